"""A deadline or a cancel ends a job, whatever it waits on.

`watch` runs after every fact, so no other rule has to remember the limit. Only the `deadline` task ends the job, and
it needs neither the provider nor Kafka. An end that is reported before that task is claimed still wins.
"""

from datetime import datetime, timedelta

from jobrelay.lifecycle.draft import Draft
from jobrelay.lifecycle.rules import canceling, copying, sending
from jobrelay.schemas.records import JobError
from jobrelay.schemas.states import Source

# A provider that has taken a cancel may need minutes to write out the part that it bills for. A result that is paid
# for waits as long for our own finalizer or store.
CANCELING_SECONDS_MAX = 900


def watch(job: Draft) -> None:
    ends_at, task = _ends_at(job), job.tasks.get("deadline")
    if ends_at is None:
        job.tasks.pop("deadline", None)
    elif task is None or (task.due_at, task.provider) != (ends_at, job.row.provider):
        job.schedule("deadline", ends_at)


def _ends_at(job: Draft) -> datetime | None:
    """The account's own deadline, of a day or more, is left to the polls, which spares most jobs this task."""
    row = job.row
    has_deadline = row.deadline_at is not None and (row.deadline_seconds or row.provider_job_id is None)
    if job.ended or not (has_deadline or row.cancel_requested):
        return None
    grace, limits = timedelta(seconds=job.policy.timing.end_grace_seconds), []
    if row.deadline_at and has_deadline:
        limits.append(row.deadline_at + grace if row.provider_job_id else row.deadline_at)
    if row.cancel_requested:
        cancel, asked_at = job.operations.get(("cancel", row.attempt)), row.cancel_requested_at or row.created_at
        if row.latch or (cancel and cancel.state == "accepted"):
            limits.append(asked_at + max(grace, timedelta(seconds=CANCELING_SECONDS_MAX)))
        else:
            limits.append(asked_at if job.create.uncertain_since else asked_at + grace)
    if row.latch and (copy := job.tasks.get("copy")):
        # The result is paid for, so a copy that has had no trouble runs on for as long as its lease is renewed.
        return max(min(limits), row.latch.at + grace, copy.due_at if copy.lease_id and not copy.tries else row.latch.at)
    return min(limits)


def claim(job: Draft) -> None:
    if (ends_at := _ends_at(job)) and ends_at <= job.now:
        end_now(job)


def end_now(job: Draft) -> None:
    """End a job that is canceled or overdue, and stop whatever it has at the provider."""
    row = job.row
    source: Source = "cancel" if row.cancel_requested else "deadline"
    if sending.is_unsent(job.create):
        sending.may_send(job, source)
        return
    call = job.tasks.get("poll") or job.tasks.get("lookup")
    said = f" The last error: {call.last_error}" if call and call.last_error else ""
    message = f"The deadline passed while {_doing(job)}.{said}"
    error = None if row.cancel_requested else JobError("deadline_exceeded", message)
    if row.latch:
        copying.give_up(job, source, error)
        return
    if row.provider_job_id:
        canceling.cancel_at_provider(job, row.attempt, source, "the job ended before its provider job")
    elif not sending.in_flight(job):
        sending.hand_back_lookup(job)  # The search goes on, and cancels a provider job that turns up.
    job.end(
        "failed" if error else "canceled", source, error.message if error else f"canceled while {_doing(job)}", error
    )


def _doing(job: Draft) -> str:
    if job.row.latch:
        return "its files could not be copied"
    if job.row.provider_job_id:
        return f"the provider reported {job.row.provider_status}"
    return "it was not known whether the provider had created the job"
