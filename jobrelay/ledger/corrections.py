"""An end never changes, so a misread one gets a correction: a linked job on the same provider job, at no cost."""

from msgspec.structs import replace

from jobrelay.ledger import reads
from jobrelay.ledger.creation import NewJob
from jobrelay.ledger.ledger import Ledger
from jobrelay.lifecycle.rules.replaying import result_to_correct_with
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.new_rows import successor_row
from jobrelay.schemas.records import JobRecord, ReviewRow


async def make_correction(ledger: Ledger, job: JobRecord, review: ReviewRow) -> str:
    """Return the correction's id. Its key comes from the job, so asking twice makes one."""
    result = result_to_correct_with(job, review, ledger.policy_of(job.row.provider))
    if result is None:
        detail = "The log holds no end of this job, and its provider has no status call to ask."
        raise Refusal(409, "action_not_allowed", detail)
    row = replace(successor_row(job.row, "correction"), deadline_seconds=None)
    job_input = await reads.job_input(ledger.database, job.row.job_id)
    return (await ledger.create(NewJob(row, job_input, result, "review"))).job.row.job_id
