"""Gives stored files to their tenant, and to whoever holds a valid signed link."""

import re
import time
from collections.abc import AsyncGenerator
from datetime import UTC, datetime

from jobrelay.ledger import files
from jobrelay.ledger.database import Database
from jobrelay.net.links import LinkSigner, read_token
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.names import ASSET_ID_PATTERN
from jobrelay.schemas.records import AssetRow, JobRecord
from jobrelay.schemas.text import JsonText
from jobrelay.schemas.views import ApiKey, Link
from jobrelay.service.access import may_see
from jobrelay.settings import Settings
from jobrelay.storage.base import Store
from jobrelay.workers.live import whole_output

_ASSET_ID = re.compile(ASSET_ID_PATTERN)


class Assets:
    def __init__(self, settings: Settings, database: Database, store: Store) -> None:
        self._database = database
        self._store = store
        self._api_url = settings.api_url
        self._signer = LinkSigner(settings.secret_key.get_secret_value())

    async def get(self, caller: ApiKey, asset_id: str) -> AssetRow:
        found = await files.assets(self._database, [asset_id]) if _ASSET_ID.fullmatch(asset_id) else []
        if not found or not may_see(caller, found[0].tenant):
            raise Refusal(404, "asset_not_found", f"There is no asset {asset_id[:80]}.")
        return found[0]

    def link(self, asset: AssetRow, seconds: int) -> Link:
        expires_at = int(time.time()) + 1 + seconds
        return Link(self._api_url + self._signer.path(asset, expires_at), datetime.fromtimestamp(expires_at, UTC))

    async def revoke_links(self, asset: AssetRow) -> None:
        await files.revoke_links(self._database, asset.asset_id)

    async def get_by_link(self, token: str) -> AssetRow:
        asset_id, expires_at = read_token(token) or ("", 0)
        asset = await files.linked_asset(self._database, asset_id) if asset_id else None
        if asset is None or not self._signer.is_genuine(token, asset, expires_at):
            raise Refusal(
                404, "link_invalid", "This link is not valid: it is mistyped or revoked, or its file was erased."
            )
        if time.time() >= expires_at:
            raise Refusal(410, "link_expired", "This link has expired.")
        return asset

    def read(self, asset: AssetRow, start: int, length: int) -> AsyncGenerator[bytes]:
        return self._store.read(asset.key, start, length)

    async def whole_output(self, job: JobRecord) -> JsonText | None:
        return await whole_output(self._store, job)
