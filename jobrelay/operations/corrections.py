"""Makes the corrections that a replay has found to be due."""

import asyncio
from collections.abc import AsyncIterator, Mapping

from jobrelay.ledger import reads
from jobrelay.ledger.corrections import make_correction
from jobrelay.ledger.events import Replay
from jobrelay.ledger.ledger import Ledger
from jobrelay.lifecycle.facts import ReviewResolved
from jobrelay.lifecycle.rules.replaying import open_misreading
from jobrelay.operations.replay import Difference
from jobrelay.schemas.actions import by_command
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.records import JobRecord

# Each holds its job's input in memory.
JOBS_AT_ONCE = 100


async def correct_all(ledger: Ledger, changes: Mapping[str, str], mode: Replay) -> AsyncIterator[list[Difference]]:
    """`changes` describes each job's correction. A rerun finishes what an interrupted one began."""

    async def correct(job: JobRecord) -> Difference:
        job_id, review = job.row.job_id, open_misreading(job.reviews)
        if review is None:
            return Difference("review", job_id, "not corrected: its review was resolved or erased meanwhile")
        try:
            correction_id = await make_correction(ledger, job, review)
            by, reason = "jobrelay replay", "it was run with --correct"
            action = by_command(
                "review.resolve", review.tenant, review.review_id, decision="bind", review_reason=review.reason
            )
            await ledger.apply(
                ReviewResolved(job_id, review.review_id, "bind", by, reason, None, correction_id), action
            )
        except Refusal as refusal:
            return Difference("review", job_id, f"{review.review_id} was not resolved: {refusal}")
        detail = f"corrected by {correction_id} from {changes[job_id]}"
        return Difference("correction", job_id, detail, corrected_by=correction_id)

    job_ids = sorted(changes)
    for start in range(0, len(job_ids), JOBS_AT_ONCE):
        part = job_ids[start : start + JOBS_AT_ONCE]
        if mode == "apply":
            jobs = await reads.load_jobs(ledger.database, part)
            yield await asyncio.gather(*(correct(jobs[job_id]) for job_id in part))
        else:
            yield [Difference("correction", job_id, f"would be corrected from {changes[job_id]}") for job_id in part]
