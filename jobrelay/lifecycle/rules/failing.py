"""What becomes of a job when a rule raises, or the ledger refuses what a rule made.

The fault is a bug of ours, so this rule leans on as little as it can. The task backs off, the job shows the error, and
a cancel, a deadline, an erasure or an operator's `fail` still ends it.
"""

from msgspec.structs import replace

from jobrelay.lifecycle import facts
from jobrelay.lifecycle.draft import Draft
from jobrelay.lifecycle.rules import canceling, copying, erasing
from jobrelay.schemas.records import JobError


def rule_failed(job: Draft, fact: facts.RuleFailed) -> None:
    row, cause = job.row, fact.cause
    error = f"internal error in {type(cause).__name__} ({fact.error}); see the log"
    if row.rule_error != error:
        job.note("api", error)
    row.rule_error = error
    task = job.held_by(cause.lease_id) if isinstance(cause, facts.Report) else None
    if task := job.tasks.get(cause.kind) if isinstance(cause, facts.Claimed) else task:
        due_at = job.retry_at(task.tries)
        job.tasks[task.kind] = replace(task, due_at=due_at, lease_id=None, tries=task.tries + 1, last_error=error)
    row.cancel_requested |= isinstance(cause, facts.CancelRequested | facts.Erased) and not job.ended
    if not job.ended:
        _end_if_asked(job, cause, error)
    if isinstance(cause, facts.Erased):
        erasing.erase(job, cause)  # If this raises again, the caller must not be given a receipt.


def _end_if_asked(job: Draft, cause: facts.Fact, error: str) -> None:
    if isinstance(cause, facts.ReviewResolved) and cause.action == "fail":
        _end(job, JobError("failed_by_review", cause.reason))
    elif job.row.cancel_requested:
        _end(job, None)
    elif job.overdue:
        _end(job, JobError("deadline_exceeded", f"The deadline passed during an {error}."))


def _end(job: Draft, error: JobError | None) -> None:
    latch, copied = job.row.latch, job.row.copied
    job.assets = copied.assets if copied else ()
    if job.row.provider_job_id:
        canceling.cancel_at_provider(job, job.row.attempt, "api", "the job was ended after an internal error")
    job.end("failed" if error else "canceled", "api", "ended after an internal error", error)
    job.row.latch = latch  # A retry fetches its result before it pays.
    copying.sweep_if_ended(job)
