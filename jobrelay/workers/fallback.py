"""Moves routed jobs to their next target while their account refuses all creates.

No submitter claims the jobs of such an account, so they need a loop of their own.
"""

import asyncio

from jobrelay.ledger.ledger import Ledger
from jobrelay.ledger.routes import held_with_fallback
from jobrelay.lifecycle.facts import AccountRefuses
from jobrelay.runtime.loops import Alarm, repeat

JOBS_AT_ONCE = 500
RECHECK_SECONDS = 1


async def fall_back_while_held(ledger: Ledger, provider: str, stop: asyncio.Event) -> None:
    async def step() -> float:
        held = await held_with_fallback(ledger.database, provider, JOBS_AT_ONCE)
        await asyncio.gather(*(ledger.apply(AccountRefuses(job_id, provider, reason)) for job_id, reason in held))
        return 0 if len(held) == JOBS_AT_ONCE else RECHECK_SECONDS

    await repeat(f"Falling back from {provider}", step, Alarm(), stop)
