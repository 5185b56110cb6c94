"""Gives stored files to their tenant, and to whoever holds a valid signed link."""

import re
import time
from collections.abc import AsyncGenerator, Mapping
from datetime import UTC, datetime

from jobrelay.ledger import files, reads
from jobrelay.ledger.database import Database
from jobrelay.net.links import LinkSigner, read_token, steady_expiry
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.names import ASSET_ID_PATTERN
from jobrelay.schemas.records import AssetRow, JobRecord
from jobrelay.schemas.text import JsonText
from jobrelay.schemas.views import ApiKey, Link
from jobrelay.service.access import TokenCaller, may_see, may_see_job
from jobrelay.service.actions import unless_routine
from jobrelay.settings import Settings
from jobrelay.storage.base import Store
from jobrelay.streams.revocations import send_revocations
from jobrelay.workers.live import whole_output

_ASSET_ID = re.compile(ASSET_ID_PATTERN)
# A store sends no Content-Security-Policy, and some ignore the headers that we ask for. So only types that a browser
# never runs are left to it.
_INERT = re.compile(r"(image|audio|video)/(?!.*xml).*|model/gltf-binary|application/(octet-stream|zip|gzip|x-tar)")


class Assets:
    def __init__(self, settings: Settings, database: Database, store: Store) -> None:
        self._database = database
        self._store = store
        self._api_url = settings.api_url
        self._kafka = settings.kafka
        self._storage = settings.storage
        self._step_seconds = settings.files.ready_link_seconds
        self._signer = LinkSigner(*settings.secret_keys)

    async def get(self, caller: ApiKey, asset_id: str) -> AssetRow:
        found = await files.assets(self._database, [asset_id]) if _ASSET_ID.fullmatch(asset_id) else []
        if not found or not await self._may_read(caller, found[0]):
            raise Refusal(404, "asset_not_found", f"There is no asset {asset_id[:80]}.")
        return found[0]

    async def _may_read(self, caller: ApiKey, asset: AssetRow) -> bool:
        if not isinstance(caller, TokenCaller):
            return may_see(caller, asset.tenant)
        jobs = await reads.load_jobs(self._database, [asset.job_id]) if asset.job_id else {}
        return any(may_see_job(caller, job.row) for job in jobs.values())

    def link(self, asset: AssetRow, seconds: int) -> Link:
        expires_at = int(time.time()) + 1 + seconds
        return Link(self._url(asset, expires_at), datetime.fromtimestamp(expires_at, UTC))

    def ready_link(self, asset: AssetRow, made_at: datetime) -> str:
        """Return a link that every reader and process gets alike for a while, so that a browser can cache the file."""
        return self._url(asset, steady_expiry(made_at.timestamp(), time.time(), self._step_seconds))

    def _url(self, asset: AssetRow, expires_at: int) -> str:
        # The links of providers and of the facade lack this mark, because their readers may not follow a redirect.
        mark = "?redirect=true" if self._is_left_to_store(asset) else ""
        return self._api_url + self._signer.path(asset, expires_at) + mark

    def _is_left_to_store(self, asset: AssetRow) -> bool:
        is_large = asset.size >= self._storage.redirect_bytes_min
        return bool(self._storage.public_url and is_large and _INERT.fullmatch(asset.content_type))

    async def url_in_store(self, asset: AssetRow, link_expires_at: int, headers: Mapping[str, str]) -> str | None:
        """Return a presigned URL, or None if we must send the file ourselves.

        It lasts as long as a ready link, because a player asks it for each later range and does not come back to us.
        """
        if not self._is_left_to_store(asset):
            return None
        expires_at = steady_expiry(0, time.time(), self._step_seconds)
        valid_from = min(expires_at - 2 * self._step_seconds, link_expires_at - 1)
        return await self._store.presign(asset.key, valid_from, min(expires_at, link_expires_at), headers)

    async def revoke_links(self, asset: AssetRow, caller: ApiKey) -> None:
        action = unless_routine(caller, "link.revoke", asset.tenant, asset.asset_id)
        await files.revoke_links(self._database, asset.asset_id, action)
        await send_revocations(self._database, self._kafka)

    async def get_by_link(self, token: str) -> tuple[AssetRow, int]:
        """Return the link's asset, and when the link expires."""
        asset_id, expires_at = read_token(token) or ("", 0)
        asset = await files.linked_asset(self._database, asset_id) if asset_id else None
        if asset is None or not self._signer.is_genuine(token, asset, expires_at):
            raise Refusal(
                404, "link_invalid", "This link is not valid: it is mistyped or revoked, or its file was erased."
            )
        if time.time() >= expires_at:
            raise Refusal(410, "link_expired", "This link has expired.")
        return asset, expires_at

    def read(self, asset: AssetRow, start: int, length: int) -> AsyncGenerator[bytes]:
        return self._store.read(asset.key, start, length)

    async def whole_output(self, job: JobRecord) -> JsonText | None:
        return await whole_output(self._store, job)
