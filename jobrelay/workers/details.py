"""Reads the usage or logs that a webhook's end left out, while the job's files are copied.

The end is already latched, so a read that fails costs only these details, and never the result.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from msgspec.structs import replace

from jobrelay.adapters.types import Rejected
from jobrelay.ledger.claims import Claim
from jobrelay.lifecycle.facts import FilesCopied, Report
from jobrelay.net.http import CallFailed
from jobrelay.schemas.errors import Unavailable
from jobrelay.schemas.observation import Observation
from jobrelay.schemas.records import JobRecord
from jobrelay.schemas.states import is_end
from jobrelay.workers.account import Account

WAITS_SECONDS = (0, 0.5, 2)


async def copy_with_details(account: Account, copy: Callable[[Claim], Awaitable[Report]], claim: Claim) -> Report:
    latch = claim.job.row.latch
    if latch is None or not latch.lacks_details:
        return await copy(claim)
    reading = asyncio.create_task(_read_end(account, claim.job))
    try:
        report = await copy(claim)
        return replace(report, details=await reading) if isinstance(report, FilesCopied) else report
    finally:
        reading.cancel()


async def _read_end(account: Account, job: JobRecord) -> Observation | None:
    with suppress(TimeoutError):
        async with asyncio.timeout(account.adapter.policy.timing.call_timeout_seconds):
            for seconds in WAITS_SECONDS:
                await asyncio.sleep(seconds)
                try:
                    seen = (await account.read_current(job)).observation
                except Rejected:
                    break
                except (CallFailed, Unavailable):
                    continue
                if is_end(seen.state):
                    return seen
    return None
