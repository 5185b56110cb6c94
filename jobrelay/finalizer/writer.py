"""Streams a file into the store, measured and checked on the way. Outputs and uploads both come through here."""

import asyncio
import hashlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from fnmatch import fnmatchcase

from msgspec import Struct
from msgspec.structs import asdict

from jobrelay.finalizer.media import HEAD_BYTES
from jobrelay.finalizer.problems import FileRefused, FileTooLarge
from jobrelay.finalizer.scanner import scanned
from jobrelay.schemas.file_names import safe_name
from jobrelay.schemas.records import AssetRow
from jobrelay.settings import MIB, Settings
from jobrelay.storage.base import Store

# A store buffers several MiB of each large file, so the number of large files written at once is limited.
LARGE_BYTES = MIB
LARGE_FILES_MAX = 16
STALL_SECONDS = 2


class Stored(Struct, frozen=True, gc=False):
    key: str
    content_type: str
    size: int
    sha256: str

    def as_asset(self, asset_id: str, job_id: str | None, tenant: str, given_name: str | None) -> AssetRow:
        name = safe_name(given_name, self.content_type, asset_id)
        return AssetRow(asset_id=asset_id, job_id=job_id, tenant=tenant, position=None, name=name, **asdict(self))


class Meter:
    """Counts and hashes what passes, and refuses more than `bytes_max`."""

    def __init__(self, bytes_max: int) -> None:
        self.size = 0
        self.digest = hashlib.sha256()
        self._bytes_max = bytes_max

    def add(self, chunk: bytes) -> None:
        self.size += len(chunk)
        if self.size > self._bytes_max:
            raise FileTooLarge(self._bytes_max)
        self.digest.update(chunk)


class _Turn:
    """A large file's slot among the `LARGE_FILES_MAX`. A file that stalls releases it, and continues without one."""

    def __init__(self, places: asyncio.Semaphore, meter: Meter) -> None:
        self.was_taken = False
        self._places = places
        self._meter = meter
        self._watch: asyncio.TimerHandle | None = None

    async def take(self) -> None:
        await self._places.acquire()
        self.was_taken = True
        self._keep_if_moving(0)

    def _keep_if_moving(self, size_before: int) -> None:
        if self._meter.size - size_before >= LARGE_BYTES:
            self._watch = asyncio.get_running_loop().call_later(STALL_SECONDS, self._keep_if_moving, self._meter.size)
        else:
            self.give_up()

    def give_up(self) -> None:
        if self._watch:
            self._watch.cancel()
            self._watch = None
            self._places.release()


class FileWriter:
    def __init__(self, settings: Settings, store: Store) -> None:
        self.store = store
        self.bytes_max = settings.limits.file_bytes_max
        self._files = settings.files
        self._large_places = asyncio.Semaphore(LARGE_FILES_MAX)

    async def write(
        self,
        key: str,
        chunks: AsyncIterator[bytes],
        type_of: Callable[[bytes], str],
        not_before: asyncio.Event | None = None,
    ) -> Stored:
        """`type_of` sees the first bytes before anything is written. A refused file leaves nothing behind."""
        head = b""
        async for chunk in chunks:
            head += chunk
            if len(head) >= HEAD_BYTES:
                break
        content_type, allowed = type_of(head[:HEAD_BYTES]), self._files.allowed_types
        if allowed is not None and not any(fnmatchcase(content_type, pattern) for pattern in allowed):
            raise FileRefused(f"A file is {content_type}, which is not among files.allowed_types.")
        if not_before:
            await not_before.wait()
        whole = preceded_by(head, chunks)
        async with aclosing(scanned(whole, self._files) if self._files.scan_command else whole) as checked:
            return await self.write_unchecked(key, checked, content_type)

    async def write_unchecked(self, key: str, chunks: AsyncIterator[bytes], content_type: str) -> Stored:
        meter = Meter(self.bytes_max)
        turn = _Turn(self._large_places, meter)

        async def measured() -> AsyncIterator[bytes]:
            async for chunk in chunks:
                meter.add(chunk)
                if meter.size > LARGE_BYTES and not turn.was_taken:
                    await turn.take()
                yield chunk

        try:
            await self.store.put(key, measured(), content_type)
        finally:
            turn.give_up()
        return Stored(key, content_type, meter.size, meter.digest.hexdigest())


async def preceded_by(first: bytes, rest: AsyncIterator[bytes]) -> AsyncGenerator[bytes]:
    yield first
    async for chunk in rest:
        yield chunk
