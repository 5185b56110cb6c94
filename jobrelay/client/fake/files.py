"""The fake's store: uploads, output files and their links."""

import hashlib
import secrets
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import filetype

from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.file_names import safe_name, type_by_name
from jobrelay.schemas.names import job_prefix, new_id
from jobrelay.schemas.records import AssetRow
from jobrelay.schemas.views import Link

URL = "http://jobrelay.invalid"
TENANT = "default"


class File(NamedTuple):
    """A file in a model's output. Plain `bytes` are a file with no name of its own."""

    content: bytes
    name: str | None = None


class Files:
    def __init__(self) -> None:
        self.assets: dict[str, AssetRow] = {}
        self._contents: dict[str, bytes] = {}
        self._by_key: dict[str, str] = {}
        self._links: dict[str, tuple[str, datetime]] = {}
        self._ready_links: dict[str, Link] = {}

    def add(self, file: File, job_id: str | None, position: int | None = None, user: str | None = None) -> AssetRow:
        asset_id = new_id("ast")
        content_type = filetype.guess_mime(file.content) or type_by_name(file.name or "") or "application/octet-stream"
        self._contents[asset_id] = file.content
        self.assets[asset_id] = AssetRow(
            asset_id=asset_id,
            job_id=job_id,
            tenant=TENANT,
            position=position,
            key=job_prefix(TENANT, job_id or asset_id) + asset_id,
            content_type=content_type,
            size=len(file.content),
            sha256=hashlib.sha256(file.content).hexdigest(),
            name=safe_name(file.name, content_type, asset_id),
            user=user,
        )
        return self.assets[asset_id]

    def upload(self, file: File, key: str, user: str | None) -> AssetRow:
        if (asset_id := self._by_key.get(key)) not in self.assets:
            asset_id = self._by_key[key] = self.add(file, None, user=user).asset_id
        if (self._contents[asset_id], self.assets[asset_id].user) != (file.content, user):
            raise Refusal(409, "key_conflict", f"This key belongs to {asset_id}, with other bytes or another user.")
        return self.assets[asset_id]

    def get(self, asset_id: str, status_if_missing: int = 404) -> AssetRow:
        if asset_id not in self.assets:
            raise Refusal(status_if_missing, "asset_not_found", f"There is no asset {asset_id}.")
        return self.assets[asset_id]

    def content(self, asset_id: str) -> bytes:
        return self._contents[self.get(asset_id).asset_id]

    def erase(self, asset: AssetRow) -> None:
        self.revoke_links(asset)
        del self.assets[asset.asset_id], self._contents[asset.asset_id]

    def link(self, asset: AssetRow, seconds: int) -> Link:
        token, expires_at = secrets.token_hex(16), datetime.now(UTC) + timedelta(seconds=seconds)
        self._links[token] = asset.asset_id, expires_at
        return Link(f"{URL}/v1/links/{token}/{asset.name}", expires_at)

    def ready_link(self, asset: AssetRow) -> str:
        if asset.asset_id not in self._ready_links:
            self._ready_links[asset.asset_id] = self.link(asset, 86_400)
        return self._ready_links[asset.asset_id].url

    def revoke_links(self, asset: AssetRow) -> None:
        self._links = {token: link for token, link in self._links.items() if link[0] != asset.asset_id}
        self._ready_links.pop(asset.asset_id, None)

    def linked_id(self, token: str) -> str:
        if token not in self._links:
            raise Refusal(404, "link_invalid", "This link is mistyped or revoked, or its file was erased.")
        asset_id, expires_at = self._links[token]
        if datetime.now(UTC) >= expires_at:
            raise Refusal(410, "link_expired", "This link has expired.")
        return asset_id
