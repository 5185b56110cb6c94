"""Downloads one file, within limits on its size and speed. A broken download resumes with a Range request."""

import re
import time
import zlib
from collections.abc import AsyncGenerator, AsyncIterator, Mapping

from aiohttp.multipart import content_disposition_filename, parse_content_disposition

from jobrelay.finalizer.media import label
from jobrelay.finalizer.problems import FileRefused, FileTooLarge, LinkDead
from jobrelay.net.http import CallFailed, GuardedClient
from jobrelay.net.transport import Response

RESUMES_MAX = 20
# A host must send this much within each `timing.call_timeout_seconds`.
PACE_BYTES = 64 * 1024
INFLATED_BLOCK_BYTES = 1024 * 1024
INFLATION_MAX = 200
INFLATION_FREE_BYTES = 16 * 1024 * 1024

_CONTENT_RANGE = re.compile(r"bytes (\d{1,18})-\d+/(\d{1,18})")


class _TooSlow(CallFailed):
    pass


class Download:
    def __init__(
        self, client: GuardedClient, url: str, bytes_max: int, key_headers: Mapping[str, str] | None = None
    ) -> None:
        self.declared_type: str | None = None  # These two are known once the first chunk has come.
        self.declared_name: str | None = None
        self._client = client
        self._url = url
        self._key_headers = key_headers
        self.target = client.check(url)
        self._bytes_max = bytes_max
        self._received = 0
        self._length: int | None = None
        self._version: str | None = None
        self._inflater: zlib._Decompress | None = None
        self._inflated = 0

    async def chunks(self) -> AsyncGenerator[bytes]:
        resumes = 0
        while True:
            start = self._received
            resume = {"Range": f"bytes={start}-", "If-Range": self._version or ""} if start else {}
            try:
                async with self._client.download(self._url, resume, self._key_headers) as response:
                    self._accept(response, start)
                    async for chunk in self._unless_too_slow(self._client.chunks(response)):
                        self._received += len(chunk)
                        if self._inflater is None:
                            yield chunk
                        else:
                            async for block in self._inflate(self._inflater, chunk):
                                yield block
                self._check_whole()
                return
            except _TooSlow:
                raise
            except CallFailed:
                # Resume only with an ETag or a date to compare, or the rest might belong to a changed file.
                resumes += 1
                if self._received == start or self._version is None or resumes > RESUMES_MAX:
                    raise

    async def _unless_too_slow(self, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        """Only the time spent waiting for the host counts, so a slow store is not held against it."""
        owed, waited, asked_at = PACE_BYTES, 0.0, time.monotonic()
        async for chunk in chunks:
            owed, waited = owed - len(chunk), waited + time.monotonic() - asked_at
            if owed <= 0:
                owed, waited = PACE_BYTES, 0
            elif waited > self._client.timeout_seconds:
                raise _TooSlow(f"{self.target.host} sent under {PACE_BYTES // 1024} KiB in {waited:.0f} seconds")
            yield chunk
            asked_at = time.monotonic()

    def _accept(self, response: Response, start: int) -> None:
        status, headers, host = response.status, response.headers, self.target.host
        if status in (400, 401, 403, 404, 410):
            raise LinkDead(f"{host} answered {status}")
        if start:
            span = _CONTENT_RANGE.fullmatch(headers.get("content-range", ""))
            if status != 206 or not span or int(span[1]) != start or self._length not in (None, int(span[2])):
                raise CallFailed(f"{host}: a download broke off at byte {start}, and cannot be resumed")
            self._length = int(span[2])
            return
        if status != 200:
            raise CallFailed(f"{host} answered {status}")
        self.declared_type = label(headers.get("content-type"))
        if disposition := headers.get("content-disposition"):
            self.declared_name = content_disposition_filename(parse_content_disposition(disposition)[1])
        self._length = int(headers["content-length"]) if "content-length" in headers else None
        if (self._length or 0) > self._bytes_max:
            raise FileTooLarge(self._bytes_max)
        etag = headers.get("etag")
        self._version = etag if etag and not etag.startswith("W/") else headers.get("last-modified")
        # We ask for no encoding, but object stores send whatever the object was uploaded with.
        encoding = headers.get("content-encoding", "").lower()
        if encoding in ("gzip", "x-gzip", "deflate"):
            self._inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
        elif encoding in ("br", "zstd", "compress"):
            raise FileRefused(f"A file came with Content-Encoding: {encoding}, which was not asked for.")

    async def _inflate(self, inflater: "zlib._Decompress", chunk: bytes) -> AsyncIterator[bytes]:
        try:
            while block := inflater.decompress(chunk, INFLATED_BLOCK_BYTES):
                self._inflated += len(block)
                if self._inflated > max(INFLATION_FREE_BYTES, self._received * INFLATION_MAX):
                    raise FileRefused(f"A compressed file expands to over {INFLATION_MAX} times its size.")
                yield block
                chunk = inflater.unconsumed_tail
        except zlib.error as error:
            raise FileRefused(f"A file's compression is broken: {error}.") from None
        if inflater.unused_data:
            raise FileRefused("A compressed file has bytes after its end.")

    def _check_whole(self) -> None:
        if self._length not in (None, self._received) or (self._inflater and not self._inflater.eof):
            raise CallFailed(f"{self.target.host}: a download ended early, after {self._received} bytes")
