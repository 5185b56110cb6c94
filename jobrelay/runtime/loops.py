"""Runs background loops, and notices those that die or hang.

A loop waits out an outage, but any other error stops the whole process, so no role is ever silently missing. A step
that hangs, such as a query to a frozen server, is reported by `stuck`. A wake-up that arrives during a step is kept, so
the loop does not sleep through new work.
"""

import asyncio
import itertools
import logging
import math
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, TypeVar

from jobrelay.schemas.backoff import backoff_seconds
from jobrelay.schemas.errors import JobrelayError, Unavailable

log = logging.getLogger(__name__)

Result = TypeVar("Result")
Loop = Callable[[asyncio.Event], Coroutine[Any, Any, None]]

# Signals can be lost, so no loop sleeps longer than this.
IDLE_SECONDS = 5.0
DRAIN_SECONDS = 20.0

# This is more than the sum of the time limits within any one step.
STUCK_SECONDS = 120

_under_way: dict[object, tuple[str, float]] = {}


def outage_backoff_seconds(failures: int) -> float:
    return backoff_seconds(failures, 0.1, 2)


class Alarm:
    """Wakes one sleeper at the earliest time that anyone has asked for since it last woke."""

    def __init__(self) -> None:
        self._due_at = math.inf
        self._timer: asyncio.TimerHandle | None = None
        self._rung = asyncio.Event()
        self.is_abandoned = False  # Its loop has stopped.

    def ring(self, after_seconds: float = 0) -> None:
        if after_seconds <= 0:
            self._rung.set()
            return
        loop = asyncio.get_running_loop()
        if loop.time() + after_seconds < self._due_at:
            self._disarm()
            self._due_at = loop.time() + after_seconds
            self._timer = loop.call_later(max(after_seconds, 0.001), self._rung.set)

    async def wait(self, seconds_max: float) -> None:
        self.ring(seconds_max)
        await self._rung.wait()
        self._rung.clear()
        self._disarm()

    def _disarm(self) -> None:
        self._due_at = math.inf
        if self._timer:
            self._timer.cancel()


async def pause(stop: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        await asyncio.wait_for(stop.wait(), seconds)


async def until_stopped(work: Awaitable[object], stop: asyncio.Event) -> bool:
    """Wait for `work`, unless `stop` comes first. Returns whether it finished."""
    working, stopping = asyncio.ensure_future(work), asyncio.create_task(stop.wait())
    try:
        await asyncio.wait([working, stopping], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            working.result()
        return working.done()
    finally:
        working.cancel()
        stopping.cancel()


async def repeat(
    name: str, step: Callable[[], Awaitable[float]], alarm: Alarm, stop: asyncio.Event, *, endless: bool = False
) -> None:
    """Call `step`, which returns how long it may sleep, until `stop`. An outage is waited out; a bug is raised.

    A step that hangs fails `/healthz`, unless it is meant to be `endless`.
    """
    stopping = asyncio.create_task(stop.wait())
    stopping.add_done_callback(lambda _: alarm.ring())
    failures, alarm.is_abandoned = 0, False
    try:
        while not stop.is_set():
            try:
                with nullcontext() if endless else watched(name):
                    seconds = await step()
            except Unavailable as error:
                log.warning("%s is waiting: %s", name, error)
                await pause(stop, outage_backoff_seconds(failures))
                failures += 1
            else:
                failures = 0
                await alarm.wait(min(seconds, IDLE_SECONDS))
    finally:
        alarm.is_abandoned = True
        stopping.cancel()


async def despite_outages(name: str, call: Callable[[], Awaitable[Result]]) -> Result:
    """Repeat an idempotent call until its server answers."""
    failures = itertools.count()
    while True:
        try:
            return await call()
        except Unavailable as error:
            log.warning("%s is waiting: %s", name, error)
            await asyncio.sleep(outage_backoff_seconds(next(failures)))


async def supervise(loops: Mapping[str, Loop], stop: asyncio.Event, drain_seconds: float = DRAIN_SECONDS) -> None:
    """Run loops until `stop`, or until one dies. Then let the rest drain, and cancel what is left."""
    tasks = [asyncio.create_task(loop(stop), name=name) for name, loop in loops.items()]
    stopping = asyncio.create_task(stop.wait())
    try:
        await asyncio.wait([stopping, *tasks], return_when=asyncio.FIRST_COMPLETED)
        died = [] if stop.is_set() else [task for task in tasks if task.done()]
        stop.set()
        if tasks:
            _, unfinished = await asyncio.wait(tasks, timeout=drain_seconds)
            if unfinished:
                log.warning("Stopping without waiting for: %s", ", ".join(task.get_name() for task in unfinished))
    finally:
        for task in (stopping, *tasks):
            task.cancel()
        endings = await asyncio.gather(*tasks, return_exceptions=True)
    for ending in endings:
        if isinstance(ending, Exception):
            raise ending
    if died:
        raise JobrelayError(f"The {died[0].get_name()} loop ended by itself.")


@contextmanager
def watched(name: str) -> Iterator[None]:
    """Count the block as stuck if it runs for longer than `STUCK_SECONDS`."""
    token = object()
    _under_way[token] = name, time.monotonic()
    try:
        yield
    finally:
        del _under_way[token]


def stuck() -> list[str]:
    too_old = time.monotonic() - STUCK_SECONDS
    return sorted({name for name, since in _under_way.values() if since < too_old})
