"""Finds lost creates among account-wide webhooks.

Such a webhook names only the provider's id. A status read shows whether that provider job carries our reference.
"""

import asyncio
from contextlib import suppress

from jobrelay.adapters.types import ProviderJob, Rejected
from jobrelay.ledger.events import set_identified, unidentified
from jobrelay.ledger.ledger import Ledger
from jobrelay.lifecycle.facts import Observed
from jobrelay.net.http import CallFailed
from jobrelay.runtime.loops import Alarm, repeat
from jobrelay.schemas.errors import Refusal, Unavailable
from jobrelay.schemas.identity import UNKNOWN_MODEL
from jobrelay.schemas.names import read_reference
from jobrelay.workers.account import Account

EVENTS_AT_ONCE = 20
RECHECK_SECONDS = 1


async def identify_parked(ledger: Ledger, account: Account, stop: asyncio.Event) -> None:
    async def identify(provider_job_id: str) -> None:
        named = None
        with suppress(Rejected):  # Our key cannot read it, so it is not ours, and asking again would not help.
            record = await account.read(ProviderJob(provider_job_id, UNKNOWN_MODEL))
            if named := read_reference(record.reference or ""):
                fact = Observed(named[0], record.observation, "lookup", named[1], echoed=True, provider=account.name)
                with suppress(Refusal):  # The job is another installation's.
                    await ledger.apply(fact)
        await set_identified(ledger.database, account.name, provider_job_id, is_ours=named is not None)

    async def step() -> float:
        provider_job_ids = await unidentified(ledger.database, account.name, EVENTS_AT_ONCE)
        for failure in await asyncio.gather(*map(identify, provider_job_ids), return_exceptions=True):
            if failure:
                raise Unavailable(str(failure)) if isinstance(failure, CallFailed) else failure
        return 0 if provider_job_ids else RECHECK_SECONDS

    await repeat(f"The search of {account.name}'s webhooks", step, Alarm(), stop, endless=True)
