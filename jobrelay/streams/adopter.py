"""Applies parked events once their job is known. With `adopt_into`, it creates a job for those that have none."""

import asyncio

from jobrelay.ledger.database import BadData
from jobrelay.ledger.events import ADOPT, settle_parked
from jobrelay.ledger.ledger import Ledger
from jobrelay.ledger.signals import task_topic
from jobrelay.runtime.batching import Pacer
from jobrelay.runtime.loops import Alarm, repeat
from jobrelay.schemas.errors import Unavailable

BATCH_MAX = 500
RECHECK_SECONDS = 2


async def adopt_parked(ledger: Ledger, provider: str, adopt_into: str | None, stop: asyncio.Event) -> None:
    alarm, pacer = Alarm(), Pacer()
    if adopt_into:
        ledger.signals.subscribe(task_topic(ADOPT, provider), alarm)

    async def step() -> float:
        await pacer.wait()
        try:
            taken = await settle_parked(ledger, provider, adopt_into, BATCH_MAX)
        except BadData as error:
            # Another process bound one of these provider jobs first. The next pass sees that.
            raise Unavailable(str(error)) from None
        pacer.count(taken, full=taken == BATCH_MAX)
        return 0 if taken == BATCH_MAX else RECHECK_SECONDS

    await repeat(f"Adoption ({provider})", step, alarm, stop)
