"""The contract that every store keeps.

An object is visible whole or not at all, and is durable once `put` returns. Stores take no locks. Two writers cannot
spoil one object, because an output's key holds the id of the lease that writes it, and a key under `inbox/` holds the
hash of its content.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Collection, Mapping, Sequence
from typing import Protocol

from jobrelay.schemas.errors import JobrelayError, Unavailable


class ObjectMissing(JobrelayError):
    """The store answered, and has no object under this key."""


class InvalidKey(JobrelayError):
    """A key that jobrelay never makes, such as one that leads out of the store."""


class StoreFull(Unavailable):
    """The store has no space left, or a quota is used up."""


class StoreDenies(Unavailable):
    """The store knows who we are, and does not allow this."""


class Store(Protocol):
    """Keys are relative paths that jobrelay makes itself. A failing store raises `Unavailable`."""

    async def prepare(self) -> None:
        """Create the bucket or directory if it is missing."""

    async def check(self) -> None:
        """Raise `Unavailable` unless the bucket or directory can be reached."""

    async def put(self, key: str, chunks: AsyncIterator[bytes], content_type: str) -> None:
        """Store the object durably, whole or not at all, in flat memory.

        An error raised by `chunks` passes through unchanged and leaves nothing behind. So does
        cancellation, except that an object under `inbox/` stays once it is whole. After `Unavailable`,
        the whole object may exist.
        """

    def read(self, key: str, start: int = 0, length: int | None = None) -> AsyncGenerator[bytes]:
        """Stream the object, or up to `length` bytes of it from `start`. The first step raises any error
        about the key, `ObjectMissing` included.
        """

    async def presign(self, key: str, valid_from: int, expires_at: int, headers: Mapping[str, str]) -> str | None:
        """Return a URL that gives anyone the object with these headers, or None if the store is not public.

        The same arguments give the same URL while the credentials stay, so that it can be cached.
        """

    def keys(self, prefix: str) -> AsyncGenerator[str]:
        """List the whole objects under a prefix that ends in a slash, at any depth and in any order."""

    async def delete(self, keys: Sequence[str]) -> None:
        """Remove objects for good, with every version of each. A missing one is no error."""

    async def clear(self, prefix: str, keep: Collection[str] = ()) -> None:
        """Remove everything under a prefix that ends in a slash, except `keep`. Old versions of objects go too."""

    async def discard_unfinished(self, prefix: str) -> None:
        """Remove what killed puts left behind in this folder, whose name ends in a slash."""

    async def close(self) -> None: ...


async def one_chunk(content: bytes) -> AsyncIterator[bytes]:
    yield content


async def read_whole(store: Store, key: str) -> bytes:
    return b"".join([chunk async for chunk in store.read(key)])
