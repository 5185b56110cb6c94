"""fal's file storage. Uploads and private files need a token, which the account's key fetches."""

import asyncio
from datetime import UTC, datetime, timedelta
from urllib.parse import quote

import msgspec
from msgspec import Struct

from jobrelay.adapters import payloads
from jobrelay.adapters.base import Adapter
from jobrelay.adapters.types import InputFile, Rejected
from jobrelay.net.hosts import HostRules, host_of
from jobrelay.net.http import NotSent, Upload, same_origin

FILE_HOSTS = ("fal.media", "*.fal.media")
RENEW_BEFORE = timedelta(minutes=1)
# An upload is public, and no erasure reaches it. So it lasts only this much longer than its job may.
UPLOAD_SPARE_SECONDS = 2 * 3600
REPLY_BYTES_MAX = 64 * 1024


class _Token(Struct):
    token: str
    token_type: str
    base_url: str
    expires_at: str

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"{self.token_type} {self.token}"}


class _Uploaded(Struct):
    access_url: str


class FalStorage:
    def __init__(self, adapter: Adapter, token_url: str) -> None:
        self._adapter = adapter
        self._token_url = token_url
        self._client = adapter.client(HostRules([host_of(token_url)], FILE_HOSTS))
        self._token: _Token | None = None
        self._renewing = asyncio.Lock()

    async def upload(self, file: InputFile) -> str:
        token = await self._current_token()
        if not self._may_get_token(token.base_url):
            raise NotSent("fal names a host for uploads that is not its own.")
        lifetime = {"expiration_duration_seconds": int(self._adapter.policy.deadline_seconds) + UPLOAD_SPARE_SECONDS}
        headers = token.headers | {
            "Content-Type": file.content_type,
            "X-Fal-File-Name": quote(file.name, safe=" ()+"),
            "X-Fal-Object-Lifecycle": msgspec.json.encode(lifetime).decode(),
        }
        body = Upload(file.chunks(), file.size)
        reply = await self._client.call(
            "POST", f"{token.base_url}/files/upload", headers, body, bytes_max=REPLY_BYTES_MAX
        )
        if reply.status >= 300:
            self._token = None  # fal may have revoked it.
            raise self._adapter.failure(reply)
        return self._adapter.decoded(reply.body, _Uploaded, "a file").access_url

    async def unlock(self, url: str) -> dict[str, str]:
        """Return the headers that open a private file, or none if the link is not fal's or the key gets no token."""
        try:
            return (await self._current_token()).headers if self._may_get_token(url) else {}
        except Rejected:
            return {}

    def _may_get_token(self, url: str) -> bool:
        if same_origin(url, self._token_url):
            return True
        return url.startswith("https://") and HostRules(FILE_HOSTS).allows(host_of(url))

    async def _current_token(self) -> _Token:
        async with self._renewing:
            expires_at = self._token and payloads.moment(self._token.expires_at)
            if self._token is None or not expires_at or expires_at - RENEW_BEFORE < datetime.now(UTC):
                reply = await self._adapter.call("POST", f"{self._token_url}?storage_type=fal-cdn-v3", b"{}")
                self._token = self._adapter.decoded(reply, _Token, "a token")
            return self._token
