"""Lets the jobs that wait for their user's turn go, as that user's other jobs end."""

import random

from jobrelay.ledger.batch import as_json
from jobrelay.ledger.leases import OLDEST_FIRST_SHARE
from jobrelay.ledger.ledger import Ledger
from jobrelay.lifecycle.facts import UserHasRoom

JOBS_AT_ONCE = 500


async def release_parked(ledger: Ledger) -> bool:
    """One process does this at a time, so that two never fill the same place. Returns whether more may be waiting."""
    async with ledger.batch() as batch:
        batch.transaction.run("lock_parked")
        rows = await batch.transaction.rows(
            "parked_with_room",
            limits=as_json(ledger.settings.user_limits),
            by_priority=random.random() >= OLDEST_FIRST_SHARE,
            limit=JOBS_AT_ONCE,
        )
        await batch.lock([job_id for (job_id,) in rows])
        for job_id in list(batch.jobs):
            batch.apply(UserHasRoom(job_id))
    return len(rows) == JOBS_AT_ONCE
