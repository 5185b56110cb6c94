"""Erasing jobs in bulk: on request, or when their retention is over."""

from jobrelay.ledger import actions
from jobrelay.ledger.batch import JobBatch
from jobrelay.ledger.ledger import Ledger
from jobrelay.lifecycle.facts import Erased
from jobrelay.schemas.actions import Action
from jobrelay.schemas.states import Source

JOBS_AT_ONCE = 500


async def erase_jobs(ledger: Ledger, job_ids: list[str], action: Action | None) -> tuple[int, int]:
    """Erase these jobs with their other tries and their shadows. Returns how many jobs and files that erased."""
    async with ledger.batch() as batch:
        jobs, files = await _erase(batch, "jobs_of_same_request", job_ids, "api")
        actions.record(batch.transaction, action, jobs)
    return jobs, files


async def _erase(batch: JobBatch, relatives: str, job_ids: list[str], source: Source) -> tuple[int, int]:
    """`relatives` names the statement that finds the jobs which go with these."""
    # A new retry or shadow locks its original. So ask again under the locks, until none has been added.
    while True:
        found = {job_id for (job_id,) in await batch.transaction.rows(relatives, job_ids=job_ids)}
        known = len(batch.jobs)
        await batch.lock({*job_ids, *found} - batch.jobs.keys())
        if len(batch.jobs) == known:
            break
    whole = [job for job in batch.jobs.values() if not job.row.erased_at]
    for job in whole:
        batch.apply(Erased(job.row.job_id, source))
    return len(whole), sum(len(job.assets) for job in whole)


async def jobs_of(ledger: Ledger, tenant: str, source_id: str | None, user: str | None) -> list[str]:
    chosen = {"tenant": tenant, "source_id": source_id, "user": user}
    rows = await ledger.database.rows("jobs_to_erase", limit=JOBS_AT_ONCE, **chosen)
    return [job_id for (job_id,) in rows]


async def erase_old_jobs(ledger: Ledger, job_ids: list[str]) -> None:
    async with ledger.batch() as batch:
        await _erase(batch, "shadows_of", job_ids, "retention")
