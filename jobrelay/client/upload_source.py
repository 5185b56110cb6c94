"""The bytes of an upload, in a form that can be sent again after a failed try."""

import asyncio
import inspect
import io
import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack
from typing import IO, Self

import httpx

from jobrelay.client import calls
from jobrelay.schemas.names import new_id

Uploadable = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]

BLOCK_BYTES = 1024 * 1024


class UploadSource:
    """A file object is read from where it stands, and is left open."""

    def __init__(self, source: Uploadable, key: str | None, name: str | None, user: str | None) -> None:
        own_name = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
        if name is None and isinstance(own_name, str | os.PathLike):
            name = os.fsencode(os.path.basename(own_name)).decode(errors="replace")
        # Without a key, the retry of an unanswered try would store the file twice.
        self.call = calls.upload(new_id("upload") if key is None else key, name, user)
        with ExitStack() as opened:
            self._file = _seekable(source, opened)
            self._start = self._file.tell()
            self._file.seek(0, os.SEEK_END)
            self._size = max(0, self._file.tell() - self._start)
            self._opened = opened.pop_all()

    def request(self, http: httpx.Client | httpx.AsyncClient) -> httpx.Request:
        # With the size known, the server refuses a file that is too large before it is sent.
        request = self.call.request(http, self._blocks() if isinstance(http, httpx.Client) else self._async_blocks())
        del request.headers["Transfer-Encoding"]
        request.headers["Content-Length"] = str(self._size)
        return request

    def _blocks(self) -> Iterator[bytes]:
        self._file.seek(self._start)
        left = self._size
        while left:
            if not (block := self._file.read(min(left, BLOCK_BYTES))):
                raise OSError("The file shrank while it was being uploaded.")
            left -= len(block)
            yield block

    async def _async_blocks(self) -> AsyncIterator[bytes]:
        blocks = self._blocks()
        while block := await asyncio.to_thread(next, blocks, b""):
            yield block

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._opened.close()


def _seekable(source: Uploadable, opened: ExitStack) -> IO[bytes]:
    if isinstance(source, bytes | bytearray | memoryview):
        return io.BytesIO(source)
    file = opened.enter_context(open(source, "rb")) if isinstance(source, str | os.PathLike) else source  # noqa: SIM115
    read = getattr(file, "read", None)
    if read is None or inspect.iscoroutinefunction(read) or not isinstance(read(0), bytes):
        raise TypeError(f"Upload a path, bytes, or a blocking file opened in binary mode, not {type(source).__name__}.")
    if hasattr(file, "seekable") and file.seekable():
        return file
    # A pipe or a download can be read only once.
    copy = opened.enter_context(tempfile.SpooledTemporaryFile(BLOCK_BYTES))  # noqa: SIM115
    shutil.copyfileobj(file, copy)
    copy.seek(0)
    return copy
