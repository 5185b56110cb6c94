"""Streams bytes into the store, measuring them on the way."""

import hashlib
from collections.abc import AsyncIterator, Callable

from msgspec import Struct

from jobrelay.finalizer.media import HEAD_BYTES
from jobrelay.finalizer.problems import too_large
from jobrelay.storage.base import Store


class Stored(Struct, frozen=True, gc=False):
    key: str
    content_type: str
    size: int
    sha256: str


async def store_file(
    store: Store, key: str, chunks: AsyncIterator[bytes], type_of: Callable[[bytes], str], bytes_max: int
) -> Stored:
    """`type_of` sees the file's first bytes before anything is written, and may refuse the file."""
    head = b""
    async for chunk in chunks:
        head += chunk
        if len(head) >= HEAD_BYTES:
            break
    content_type = type_of(head[:HEAD_BYTES])
    digest, size = hashlib.sha256(), 0

    async def measured() -> AsyncIterator[bytes]:
        nonlocal size
        chunk: bytes | None = head
        while chunk is not None:
            size += len(chunk)
            if size > bytes_max:
                raise too_large(bytes_max)
            digest.update(chunk)
            yield chunk
            chunk = await anext(chunks, None)

    await store.put(key, measured(), content_type)
    return Stored(key, content_type, size, digest.hexdigest())
