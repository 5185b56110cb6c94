"""The asynchronous half of a store. A subclass supplies the blocking half, which runs in threads.

A thread runs only while a block is read or written, so a slow download or reader holds none. A thread cannot be
cancelled, so a cancelled put may still finish its write. The cleanup therefore waits for that write, and then aborts
the upload or deletes the object.
"""

import asyncio
import re
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import aclosing, suppress
from itertools import islice
from typing import Any, Protocol, TypeVar

from jobrelay.schemas.errors import Unavailable
from jobrelay.storage.base import InvalidKey

T = TypeVar("T")

THREADS = 16
QUEUE_SECONDS_MAX = 20
CLEANUP_WAIT_SECONDS = 5
KEYS_PER_STEP = 1000

# A key here is a hash of its content. Two puts can share it, so a cancelled one must not delete the object.
SHARED_PREFIX = "inbox/"

# No part may start with a dot. That rules out `..`, and reserves hidden names for the stores' own use.
_KEY = re.compile(r"[^./\0][^/\0]*(/[^./\0][^/\0]*)*")


class Upload(Protocol):
    """One put. Its methods are called one at a time, and it does no I/O before the first."""

    def append(self, block: bytes) -> None: ...

    def finish(self, last_block: bytes) -> None: ...

    def abort(self) -> None: ...


class ThreadedStore(ABC):
    block_bytes: int
    failures: tuple[type[Exception], ...]

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(THREADS, thread_name_prefix="store")

    async def prepare(self) -> None:
        await self._run(self._prepare)

    async def check(self) -> None:
        await self._run(self._check)

    async def put(self, key: str, chunks: AsyncIterator[bytes], content_type: str) -> None:
        # The source is awaited on the event loop, while a thread writes the previous block.
        upload = self._upload(_checked(key), content_type)
        step: Future[None] | None = None
        last_step: Future[None] | None = None
        pieces: list[bytes | memoryview] = []
        room = self.block_bytes
        try:
            async for chunk in chunks:
                rest: bytes | memoryview = chunk
                while len(rest) > room:
                    rest = memoryview(rest)
                    pieces.append(rest[:room])
                    if step:
                        await asyncio.wrap_future(step)
                    step = self._submit(_write, upload.append, pieces)
                    rest, pieces, room = rest[room:], [], self.block_bytes
                pieces.append(rest)
                room -= len(rest)
            if step:
                await asyncio.wrap_future(step)
            step = last_step = self._submit(_write, upload.finish, pieces)
            await asyncio.wrap_future(step)
        except BaseException:
            if step:
                await self._clean_up_after(step, lambda: self._undo(key, upload, last_step))
            raise

    def read(self, key: str, start: int = 0, length: int | None = None) -> AsyncGenerator[bytes]:
        def blocks() -> Generator[bytes]:
            yield from self._read(_checked(key), start, length)

        return self._stream(blocks())

    async def keys(self, prefix: str) -> AsyncGenerator[str]:
        def batches() -> Generator[list[str]]:
            keys = self._keys(checked_folder(prefix))
            while batch := list(islice(keys, KEYS_PER_STEP)):
                yield batch

        async with aclosing(self._stream(batches())) as stream:
            async for batch in stream:
                for key in batch:
                    yield key

    async def delete(self, keys: Sequence[str]) -> None:
        if keys:
            await self._run(self._delete, [_checked(key) for key in keys])

    async def clear(self, prefix: str, keep: Collection[str] = ()) -> None:
        await self._run(self._clear, checked_folder(prefix), keep)

    async def close(self) -> None:
        await asyncio.to_thread(self._pool.shutdown)

    async def _run(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._submit(function, *arguments))

    def _submit(self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        return self._pool.submit(self._call, time.monotonic() + QUEUE_SECONDS_MAX, function, arguments)

    def _call(self, start_by: float, function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        # If the store hangs, fail queued calls at once. Otherwise each would wait for its own timeout in turn.
        if time.monotonic() > start_by:
            raise Unavailable("The store is too slow", f"a call waited {QUEUE_SECONDS_MAX} seconds for its turn.")
        try:
            return function(*arguments)
        except self.failures as error:
            raise self._unavailable(error) from None

    async def _stream(self, items: Generator[T]) -> AsyncGenerator[T]:
        """Fetch each item in a separate call to the pool, so that a slow reader holds no thread."""
        while True:
            step: Future[T | None] = self._submit(next, items, None)
            try:
                if (item := await asyncio.wrap_future(step)) is None:
                    return
                yield item
            except (asyncio.CancelledError, GeneratorExit):
                if step.done():
                    items.close()
                else:
                    await self._clean_up_after(step, items.close)
                raise

    async def _clean_up_after(self, step: Future[Any], clean_up: Callable[[], None]) -> None:
        """Run `clean_up` once `step` has finished. It still runs if we stop waiting for it."""

        def follow() -> None:
            wait([step])
            with suppress(Unavailable, *self.failures):  # `discard_unfinished` and `delete` remove what is left.
                clean_up()

        await asyncio.wait([asyncio.wrap_future(self._pool.submit(follow))], timeout=CLEANUP_WAIT_SECONDS)

    def _undo(self, key: str, upload: Upload, last_step: Future[None] | None) -> None:
        if last_step is None or last_step.cancelled() or last_step.exception():
            upload.abort()
        elif not key.startswith(SHARED_PREFIX):
            self._delete([key])

    @abstractmethod
    def _prepare(self) -> None: ...

    @abstractmethod
    def _check(self) -> None: ...

    @abstractmethod
    def _upload(self, key: str, content_type: str) -> Upload: ...

    @abstractmethod
    def _read(self, key: str, start: int, length: int | None) -> Generator[bytes]: ...

    @abstractmethod
    def _keys(self, prefix: str) -> Generator[str]: ...

    @abstractmethod
    def _delete(self, keys: Sequence[str]) -> None: ...

    @abstractmethod
    def _clear(self, prefix: str, keep: Collection[str]) -> None: ...

    @abstractmethod
    def _unavailable(self, error: Exception) -> Unavailable:
        """Translate one of `failures` into an error whose message holds no secret."""


def _write(write: Callable[[bytes], None], pieces: list[bytes | memoryview]) -> None:
    block = b"".join(pieces)
    pieces.clear()
    write(block)


def checked_folder(prefix: str) -> str:
    return _checked(prefix.removesuffix("/")) + "/"


def _checked(key: str) -> str:
    if not _KEY.fullmatch(key):
        raise InvalidKey(f"{key[:200]!r} is no storage key: one of its parts is empty or starts with a dot.")
    return key
