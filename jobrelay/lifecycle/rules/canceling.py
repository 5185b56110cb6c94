"""A cancel is a request. It is free before the send, and after that the provider is asked.

It races with the provider's own end, and loses to it: a result that was paid for is kept.
"""

from jobrelay.lifecycle.draft import Draft
from jobrelay.lifecycle.facts import CancelAnswered
from jobrelay.lifecycle.rules import sending
from jobrelay.schemas.observation import Observation
from jobrelay.schemas.records import Operation, Task
from jobrelay.schemas.states import OperationState, Source

# Once the job has ended, nobody waits on the cancel; it only saves the provider's time.
TRIES_AFTER_END_MAX = 10


def request(job: Draft) -> None:
    row = job.row
    if row.cancel_requested or job.ended:
        return
    row.cancel_requested, row.cancel_requested_at = True, job.now
    if row.rule_error:
        # If its rule fails again, that ends the job.
        for kind in list(job.tasks):
            job.make_due(kind)
    if row.latch:
        job.note("api", "cancel requested after the provider's end, which stands")
        if (copy := job.tasks.get("copy")) and copy.lease_id is None:
            job.make_due("copy")  # The next try shows whether the files are worth the wait.
    elif sending.is_unsent(job.create):
        sending.may_send(job, "api")
    elif row.provider_job_id is None:
        job.note("api", "cancel requested; it is sent once the provider job is known")
    else:
        cancel_at_provider(job, row.attempt, "api", "the caller asked")


def cancel_at_provider(job: Draft, attempt: int, source: Source, why: str) -> None:
    create = job.operations["create", attempt]
    earlier = job.operations.get(("cancel", attempt))
    if create.state == "confirmed" or create.borrowed or (earlier and earlier.state != "failed"):
        return
    cancel = Operation(
        job_id=create.job_id,
        kind="cancel",
        attempt=attempt,
        provider=create.provider,
        resource_id=create.resource_id,
    )
    job.mark(cancel, "pending", source, why)
    job.make_due("cancel")


def next_cancel(operations: tuple[Operation, ...]) -> Operation | None:
    unanswered = (op for op in operations if op.kind == "cancel" and op.state in ("pending", "sent"))
    return min(unanswered, key=lambda operation: operation.attempt, default=None)


def claim(job: Draft, task: Task, lease_id: str) -> None:
    cancel = next_cancel(tuple(job.operations.values()))
    if cancel is None:
        job.drop("cancel")
    elif job.ended and task.tries >= TRIES_AFTER_END_MAX:
        job.mark(cancel, "failed", "cancel", f"given up after {task.tries} tries: {task.last_error}")
        _take_next(job)
    else:
        # A cancel is idempotent, so one that is already `sent` simply goes again.
        if cancel.state == "pending":
            job.mark(cancel, "sent", "cancel", "calling the provider", sent_at=job.now)
        job.lease(task, lease_id)


def answered(job: Draft, fact: CancelAnswered) -> None:
    cancel = job.operations.get(("cancel", fact.attempt))  # A failover may have made the ledger forget it.
    if cancel and cancel.state == "sent":
        state: OperationState = "failed" if fact.refusal else "accepted"
        job.mark(cancel, state, "cancel", fact.refusal or "the provider took the request")
    if job.held_by(fact.lease_id):
        _take_next(job)


def provider_job_ended(job: Draft, attempt: int, seen: Observation, source: Source) -> None:
    cancel = job.operations.get(("cancel", attempt))
    if cancel is None or cancel.state in ("confirmed", "failed"):
        return
    if seen.state == "canceled":
        job.mark(cancel, "confirmed", source, f"the provider reports {seen.status}")
    else:
        job.mark(cancel, "failed", source, f"the provider job ended first, as {seen.status}")
    _take_next(job)


def _take_next(job: Draft) -> None:
    if next_cancel(tuple(job.operations.values())):
        job.schedule("cancel", job.now)
    else:
        job.drop("cancel")
