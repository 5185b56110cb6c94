"""After a recovery, searches the providers' lists for jobs that we paid for and that reached neither replica nor log.

They are kept as unmatched events, like those that a webhook tells of. `jobrelay audit` reports both. One that shows
where a known job fell back to is given to that job.
"""

import asyncio
import logging
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial

from jobrelay.adapters.types import NoSuchJob, ProviderJob, Record, Rejected
from jobrelay.ledger import events, reads, recovery
from jobrelay.ledger.ledger import Ledger
from jobrelay.lifecycle.facts import Observed
from jobrelay.lifecycle.rules.sending import is_forgotten_fallback
from jobrelay.net.http import CallFailed
from jobrelay.runtime.loops import IDLE_SECONDS
from jobrelay.schemas.errors import Unavailable
from jobrelay.workers.account import Account
from jobrelay.workers.lookup import CLOCK_SKEW
from jobrelay.workers.matching import claimed_name
from jobrelay.workers.search import Searcher, insisting, unclaimed

log = logging.getLogger(__name__)


async def search_if_due(ledger: Ledger, accounts: Iterable[Account]) -> float:
    # A create that was under way at the failover may land, and be listed, only some time after it.
    timing = ledger.settings.timing
    if due := await recovery.orphans_since(ledger.database, timing.settle_seconds):
        try:
            for account in accounts:
                await _search(ledger, account, due[0])
        except CallFailed as error:
            raise Unavailable("A provider's list cannot be read", error) from None
        await recovery.orphans_searched(ledger.database, due[1])
    return min(IDLE_SECONDS, timing.settle_seconds)


async def _search(ledger: Ledger, account: Account, since: datetime) -> None:
    database, searcher = ledger.database, Searcher(account, ledger.database)
    routed = (it for route in ledger.settings.routes.values() for it in route.targets if it.provider == account.name)
    models = [*await recovery.recent_models(database, account.name), *(it.model for it in routed)]
    try:
        for where, model in searcher.lists_of(models).items():
            async for page in searcher.pages(where, since - CLOCK_SKEW, datetime.now(UTC) + CLOCK_SKEW):
                unbound = await insisting(partial(unclaimed, database, account.name, page))
                records = await asyncio.gather(*(_in_full(account, model, it) for it in unbound))
                for listed, in_full in zip(unbound, records, strict=True):
                    await insisting(partial(_report, ledger, account, listed, in_full))
    except Rejected as error:
        log.warning("The list of %s cannot be searched for lost jobs: %s", account.name, error)


async def _in_full(account: Account, model: str, listed: Record) -> Record | None:
    """Return None for a job that cannot be read, since one such job must not make the whole search begin again."""

    async def read() -> Record:
        with suppress(NoSuchJob):
            return await account.read(ProviderJob(listed.observation.provider_job_id, model))
        return listed

    try:
        return await insisting(read)
    except CallFailed as error:
        log.warning("%s is listed, but cannot be read: %s", listed.observation.provider_job_id, error)
        return None


async def _report(ledger: Ledger, account: Account, listed: Record, in_full: Record | None) -> None:
    """A record that carries no name at all may be ours, unless each of our creates carries one and it is whole."""
    record = in_full or listed
    is_unnamed = record.webhook_url is None and record.reference is None
    if named := claimed_name(record):
        job_id, attempt = named
        job = (await reads.load_jobs(ledger.database, [job_id])).get(job_id)
        if job and is_forgotten_fallback(job.row, attempt, account.name):
            fact = Observed(job_id, record.observation, "lookup", attempt, echoed=True, provider=account.name)
            await ledger.apply(fact)
        elif not await recovery.standings(ledger.database, [job_id]):
            await events.park(ledger, account.name, record.observation, "orphan")
    elif is_unnamed and not (in_full and account.adapter.policy.has_webhooks):
        await events.park(ledger, account.name, record.observation, "unknown")
