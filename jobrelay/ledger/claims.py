"""A leased task, as its worker gets it."""

from collections.abc import Mapping

from msgspec import Struct

from jobrelay.ledger.batch import JobBatch
from jobrelay.schemas.facts import Claimed
from jobrelay.schemas.names import new_id
from jobrelay.schemas.records import JobRecord
from jobrelay.schemas.states import TaskKind
from jobrelay.schemas.text import JsonText


class Claim(Struct, frozen=True, gc=False):
    """`lease_id` is the fencing token: a report that carries a lost one changes nothing."""

    job: JobRecord
    lease_id: str
    input: JsonText | None
    is_probe: bool

    @property
    def job_id(self) -> str:
        return self.job.row.job_id


def lease_tasks(
    batch: JobBatch, job_ids: list[str], kind: TaskKind, inputs: Mapping[str, JsonText | None], is_probe: bool
) -> list[Claim]:
    """`decide` may settle a task instead of leasing it."""
    claims = []
    for job_id in job_ids:
        lease_id = new_id("lease")
        job = batch.apply(Claimed(job_id, kind, lease_id))
        if any(task.lease_id == lease_id for task in job.tasks):
            claims.append(Claim(job, lease_id, inputs.get(job_id), is_probe))
    return claims
