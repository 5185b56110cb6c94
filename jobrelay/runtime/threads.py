"""Brings a blocking source into the event loop."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from typing import TypeVar

Batch = TypeVar("Batch")


async def in_thread(batches: Iterator[Batch]) -> AsyncIterator[Batch]:
    """Iterate over a blocking source in a thread, one batch ahead of the caller."""
    ahead = asyncio.create_task(asyncio.to_thread(next, batches, None))
    while (batch := await ahead) is not None:
        ahead = asyncio.create_task(asyncio.to_thread(next, batches, None))
        yield batch
