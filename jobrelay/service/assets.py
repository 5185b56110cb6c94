"""Stored files, for those who may have them."""

import re
from collections.abc import AsyncGenerator

from jobrelay.ledger import reads
from jobrelay.ledger.database import Database
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.names import ULID_PATTERN
from jobrelay.schemas.records import AssetRow
from jobrelay.schemas.views import ApiKey
from jobrelay.service.access import may_see
from jobrelay.storage.base import Store

_ASSET_ID = re.compile(f"ast_{ULID_PATTERN}")


class Assets:
    def __init__(self, database: Database, store: Store) -> None:
        self._database = database
        self._store = store

    async def get(self, caller: ApiKey, asset_id: str) -> AssetRow:
        asset = await reads.asset(self._database, asset_id) if _ASSET_ID.fullmatch(asset_id) else None
        if asset is None or not may_see(caller, asset.tenant):
            raise Refusal(404, "asset_not_found", f"There is no asset {asset_id[:80]}.")
        return asset

    def read(self, asset: AssetRow, start: int, length: int) -> AsyncGenerator[bytes]:
        return self._store.read(asset.key, start, length)
