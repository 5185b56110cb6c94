"""A small object's PUT, signed by minio and sent from the event loop, at half the cost of minio's own call."""

import time
from urllib.parse import urlunsplit

from minio import Minio
from minio.credentials.credentials import Credentials
from minio.signer import sign_v4_s3

from jobrelay.net.hosts import HostRules
from jobrelay.net.http import CallFailed, GuardedClient
from jobrelay.settings import MIB
from jobrelay.storage.s3_client import TIMEOUT_SECONDS

BYTES_MAX = MIB // 4
# minio renews credentials ten seconds before they expire.
READY_SECONDS = 5


class SmallPuts:
    """Finding credentials and the region may block, so this borrows them from an ordinary put before it."""

    def __init__(self, client: Minio, bucket: str) -> None:
        self._client = client
        self._bucket = bucket
        self._borrowed: tuple[Credentials, str] | None = None
        self._ready_until = 0.0
        self._by_host: dict[str, GuardedClient] = {}

    def takes(self, size: int) -> bool:
        return size <= BYTES_MAX and time.monotonic() < self._ready_until

    def make_ready(self) -> None:
        """Blocks."""
        if self._client._provider:
            self._borrowed = self._client._provider.retrieve(), self._client._get_region(self._bucket)
            self._ready_until = time.monotonic() + READY_SECONDS

    async def put(self, name: str, content: bytes, content_type: str) -> bool:
        """False if it may have failed. minio's own call then tries again, and explains any error."""
        if self._borrowed is None:
            return False
        credentials, region = self._borrowed
        url = self._client._base_url.build(method="PUT", region=region, bucket_name=self._bucket, object_name=name)
        headers, date = self._client._build_headers(url.netloc, {"Content-Type": content_type}, content, credentials)
        digest = str(headers["x-amz-content-sha256"])
        signed = sign_v4_s3(
            method="PUT",
            url=url,
            region=region,
            headers=headers,
            credentials=credentials,
            content_sha256=digest,
            date=date,
        )
        target = urlunsplit(url)
        if url.netloc not in self._by_host:
            self._by_host[url.netloc] = GuardedClient(HostRules.only_host_of(target), TIMEOUT_SECONDS)
        try:
            reply = await self._by_host[url.netloc].call("PUT", target, signed, content, bytes_max=MIB)  # type: ignore[arg-type]
        except CallFailed:
            reply = None
        if reply is None or reply.status != 200:
            self._ready_until = 0
            return False
        return True

    async def close(self) -> None:
        for http in self._by_host.values():
            await http.close()
