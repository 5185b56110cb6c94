"""Erasing jobs in bulk: on request, or when their retention is over."""

from jobrelay.ledger.ledger import Ledger
from jobrelay.schemas.facts import Erased
from jobrelay.schemas.states import Source

JOBS_AT_ONCE = 500


async def erase_jobs(ledger: Ledger, job_ids: list[str], source: Source, by: str) -> tuple[int, int]:
    """How many jobs and files this erased."""
    async with ledger.batch() as batch:
        shadows = await batch.transaction.rows("shadows_of", job_ids=job_ids)  # Each holds a copy of its job's input.
        await batch.lock([*job_ids, *(job_id for (job_id,) in shadows)])
        whole = [job for job in batch.jobs.values() if not job.row.erased_at]
        for job in whole:
            batch.apply(Erased(job.row.job_id, source, by))
    return len(whole), sum(len(job.assets) for job in whole)


async def jobs_of(ledger: Ledger, tenant: str, source_id: str | None) -> list[str]:
    rows = await ledger.database.rows("jobs_to_erase", tenant=tenant, source_id=source_id, limit=JOBS_AT_ONCE)
    return [job_id for (job_id,) in rows]


async def erase_old_jobs(ledger: Ledger, days: float) -> int:
    await ledger.database.rows("drop_events_past_retention", days=days)
    rows = await ledger.database.rows("jobs_past_retention", days=days, limit=JOBS_AT_ONCE)
    if rows:
        await erase_jobs(ledger, [job_id for (job_id,) in rows], "retention", "retention.jobs_days")
    return len(rows)
