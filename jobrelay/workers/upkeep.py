"""Runs a step of the ledger's own that belongs to no single job."""

import asyncio
from collections.abc import Awaitable, Callable

from jobrelay.ledger.signals import Signals
from jobrelay.runtime.loops import Alarm, repeat

# Under load, the signals of this long share one step.
GAP_SECONDS = 0.05
IDLE_SECONDS = 2


async def keep_up(
    name: str, step: Callable[[], Awaitable[bool]], signals: Signals, topic: str | None, stop: asyncio.Event
) -> None:
    """`step` returns whether more work may be waiting. A signal on `topic` says that there is some."""
    alarm = Alarm()
    if topic:
        signals.subscribe(topic, alarm)

    async def paced() -> float:
        if await step():
            return 0
        await asyncio.sleep(GAP_SECONDS)
        return IDLE_SECONDS

    await repeat(name, paced, alarm, stop)
