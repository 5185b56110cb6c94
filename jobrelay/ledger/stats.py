"""The ledger's figures. Their cost grows with the open work, not with the jobs that have ended."""

from collections.abc import Sequence
from typing import get_args

from msgspec.structs import replace

from jobrelay.ledger.database import Database, Transaction
from jobrelay.ledger.reads import load_jobs
from jobrelay.schemas.records import JobRecord, TimelineEntry
from jobrelay.schemas.states import TaskKind
from jobrelay.schemas.stats import OPEN_STATES, Backlogs, JobTime, LedgerStats, ProviderStats, WaitingCompletions

TASK_KINDS: tuple[TaskKind, ...] = get_args(TaskKind)


async def read_stats(database: Database, accounts: Sequence[str], tenant: str | None, seconds: float) -> LedgerStats:
    async with database.transaction() as transaction:
        transaction.run("limit_stats_time", ms=str(int(1000 * seconds)))
        providers = await _open_jobs(transaction, accounts, tenant)
        await _add_waits(transaction, providers, tenant)
        await _add_accounts(transaction, providers, in_full=tenant is None)
        ((reviews, review_seconds),) = await transaction.rows("review_stats", tenant=tenant)
        backlogs = await _backlogs(transaction) if tenant is None else None
    return LedgerStats(
        providers=list(providers.values()),
        open_reviews=reviews,
        oldest_review_seconds=review_seconds,
        backlogs=backlogs,
    )


async def _backlogs(transaction: Transaction) -> Backlogs:
    (figures,) = await transaction.rows("backlog_stats")
    waiting = tuple(WaitingCompletions(*row) for row in await transaction.rows("waiting_stats"))
    return replace(Backlogs(*figures), waiting=waiting)


async def _open_jobs(transaction: Transaction, accounts: Sequence[str], tenant: str | None) -> dict[str, ProviderStats]:
    rows = await transaction.rows("open_job_stats", tenant=tenant)
    # A job outlives its account's settings.
    providers = {
        name: ProviderStats(
            provider=name, open_jobs=dict.fromkeys(OPEN_STATES, 0), task_lag_seconds=dict.fromkeys(TASK_KINDS, 0)
        )
        for name in (*accounts, *(row[0] for row in rows))
    }
    for name, state, count, job_id, age in rows:
        stats = providers[name]
        stats.open_jobs[state] = count
        if stats.oldest_open is None or age > stats.oldest_open.seconds:
            stats.oldest_open = JobTime(job_id, age)
    return providers


async def _add_waits(transaction: Transaction, providers: dict[str, ProviderStats], tenant: str | None) -> None:
    scope = {"providers": list(providers), "tenant": tenant}
    for name, job_id, seconds in await transaction.rows("nearest_expiries", **scope):
        providers[name].nearest_expiry = JobTime(job_id, seconds)
    for name, kind, seconds in await transaction.rows("task_lags", kinds=list(TASK_KINDS), **scope):
        providers[name].task_lag_seconds[kind] = seconds


async def _add_accounts(transaction: Transaction, providers: dict[str, ProviderStats], *, in_full: bool) -> None:
    for name, paused, held in await transaction.rows("account_stats"):
        if stats := providers.get(name):
            stats.status = "paused" if paused else "held"
            stats.status_reason = (paused or held) if in_full else None
    if in_full:
        for name, at in await transaction.rows("last_webhooks", providers=list(providers)):
            providers[name].last_webhook_at = at


async def jobs_with_states(database: Database, job_ids: list[str]) -> list[tuple[JobRecord, list[TimelineEntry]]]:
    """Each job, and when it entered each of its states."""
    entries: dict[str, list[TimelineEntry]] = {job_id: [] for job_id in job_ids}
    for row in await database.rows("state_entries", job_ids=job_ids):
        entries[row[0]].append(TimelineEntry(*row))
    return [(job, entries[job_id]) for job_id, job in (await load_jobs(database, job_ids)).items()]
