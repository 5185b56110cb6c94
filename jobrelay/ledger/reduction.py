"""Reduces erased jobs to one small row each, which keeps the job's key used and its provider job taken.

A reduced job cannot be loaded. Whatever could make a job again asks for it: a create, an event and a recovery.
"""

from collections.abc import Collection

from jobrelay.ledger.database import Database, Transaction


async def reduce_jobs(database: Database, job_ids: list[str]) -> None:
    async with database.transaction("") as transaction:
        transaction.run("lock_jobs", job_ids=job_ids)
        transaction.run("reduce_jobs", job_ids=job_ids)


async def reduced_among(database: Database | Transaction, job_ids: Collection[str]) -> dict[str, str]:
    """The tenant of each of these jobs that has been reduced."""
    return dict(await database.rows("reduced_among", job_ids=list(job_ids))) if job_ids else {}
