"""Lets concurrent callers share one commit.

A batcher runs one batch at a time, in the order of arrival, and gives each caller its own result. A caller that is
canceled does not cancel the batch, so its item may still be committed.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# The gap is longest from this many jobs a second on. Workers that share the load must each reach it before their cores
# are full. It grows with this power of the rate, so that it stays under a millisecond up to 100 jobs a second.
BUSY_JOBS_PER_SECOND = 250
GAP_POWER = 6
GAP_SECONDS_MAX = 0.120
CALLER_GAP_SECONDS = 0.050  # This is the longest gap while a caller waits for its answer.
RATE_WINDOW_SECONDS = 0.5


class Pacer:
    """Waits between batches when the load is high, so that they grow. Under a light load it does not wait."""

    def __init__(self, items_per_job: float = 1, gap_seconds_max: float = GAP_SECONDS_MAX) -> None:
        self._busy_rate = BUSY_JOBS_PER_SECOND * items_per_job
        self._gap_seconds_max = gap_seconds_max
        self._items_per_second = 0.0
        self._started_at = self._counted_at = time.monotonic()

    async def wait(self) -> None:
        gap = self._gap_seconds_max * min(1, self._items_per_second / self._busy_rate) ** GAP_POWER
        left = self._started_at + gap - time.monotonic()
        if left > 0.001:
            await asyncio.sleep(left)
        self._started_at = time.monotonic()

    def count(self, items: int, *, full: bool = False) -> None:
        now = time.monotonic()
        self._items_per_second *= math.exp((self._counted_at - now) / RATE_WINDOW_SECONDS)
        self._items_per_second += items / RATE_WINDOW_SECONDS
        self._counted_at = now
        if full:
            self._started_at = 0  # Waiting cannot make the next batch any bigger.


class Batcher(Generic[Item, Result]):
    """Passes the waiting items to `handle` together. It must return a result or an exception for each, in order."""

    def __init__(
        self,
        handle: Callable[[list[Item]], Awaitable[Sequence[Result | Exception]]],
        size_max: int = 500,
        pacer: Pacer | None = None,
    ) -> None:
        self._handle = handle
        self._size_max = size_max
        self._waiting: list[tuple[Item, asyncio.Future[Result]]] = []
        self._pacer = pacer or Pacer()
        self._draining: asyncio.Task[None] | None = None

    def submit(self, item: Item) -> asyncio.Future[Result]:
        future: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        self._waiting.append((item, future))
        if self._draining is None or self._draining.done():
            self._draining = asyncio.create_task(self._drain())
        return future

    async def _drain(self) -> None:
        while self._waiting:
            await self._pacer.wait()
            batch, self._waiting = self._waiting[: self._size_max], self._waiting[self._size_max :]
            self._pacer.count(len(batch), full=bool(self._waiting))
            try:
                results = await self._handle([item for item, _ in batch])
            except Exception as error:
                results = [error] * len(batch)
            for (_, future), result in zip(batch, results, strict=True):
                if future.cancelled():
                    continue
                if isinstance(result, Exception):
                    future.set_exception(result)
                else:
                    future.set_result(result)
