"""A job with `after`: it is sent only once its earlier jobs have completed, and are still current."""

from msgspec.structs import replace

from jobrelay.lifecycle.draft import Draft
from jobrelay.lifecycle.facts import CreateNotSent, EarlierJobSeen, EarlierJobSuperseded
from jobrelay.lifecycle.rules import sending
from jobrelay.schemas.records import JobError
from jobrelay.schemas.states import is_end


def seen(job: Draft, fact: EarlierJobSeen) -> None:
    task = job.held_by(fact.lease_id)
    if task is None:
        return
    if fact.state == "completed":
        job.drop("after")
        if job.row.after_all and job.row.after_all.group:
            job.row.after_all = replace(job.row.after_all, jobs=fact.results or ())
        job.note("submit", f"{job.row.after or 'what it comes after'} has completed")
        sending.take_turn(job)
    elif fact.state is None or is_end(fact.state):
        message = f"{fact.earlier}, which this job comes after, is {fact.state or 'erased'}. Nothing was sent."
        sending.end_unsent(job, "failed", "submit", message, JobError("earlier_job_failed", message))
    elif fact.waited:
        job.schedule("after", job.now)
    else:
        job.retry_later(task, None)


def superseded(job: Draft, fact: EarlierJobSuperseded) -> None:
    if job.held_by(fact.lease_id):
        job.row.superseded = True
        reason = f"{fact.earlier_job_id}, which it builds on, is superseded"
        sending.create_failed(job, CreateNotSent(fact.job_id, fact.lease_id, reason))
