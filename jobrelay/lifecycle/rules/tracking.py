"""Following a provider job to its first confirmed end, or to the deadline.

Webhooks and polls come twice and out of order. A state only ever moves forward, and the first end is latched: it is
recorded as final while the job stays open for its files, and no later report changes it.
"""

from msgspec.structs import replace

from jobrelay.lifecycle.draft import Draft
from jobrelay.lifecycle.facts import CancelAnswered, Polled
from jobrelay.lifecycle.rules import billing, callbacks, canceling, copying, deadlines, polling, sending
from jobrelay.schemas.observation import FORGOTTEN, Observation
from jobrelay.schemas.records import JobError, Latch, Task
from jobrelay.schemas.states import RANK, EndState, Source, is_end

# What these sources report is the provider's whole record: a further read would add nothing.
STATUS_READS: tuple[Source, ...] = ("poll", "lookup", "review")


def track(job: Draft, attempt: int, seen: Observation, source: Source) -> None:
    """Apply what the provider said about the job that this attempt made."""
    row = job.row
    if seen.resources:
        row.resources = tuple(dict.fromkeys((*(row.resources or ()), *seen.resources)))
    billing.observe(job, attempt, seen, is_read=source in STATUS_READS and not row.erased_at)
    current = attempt == row.attempt
    if current and row.latch:
        _after_latch(job, row.latch, seen, source)
    elif not current or job.ended:
        if is_end(seen.state):
            _confirm(job, attempt, seen, source, "which comes too late to move the job")
    elif seen.partial and source not in STATUS_READS:
        polling.hinted(job)
    elif sending.is_refetching(job) and (seen.state != "completed" or seen.output_removed):
        sending.pay_again(job, source)  # One that still runs may be the very job that hung.
    elif is_end(seen.state):
        _latch(job, seen.state, seen, source)
    else:
        _progress(job, seen, source)
        callbacks.note_progress(job, seen)
        if seen.unconfirmed:
            _review_unconfirmed(job, seen, source)


def _review_unconfirmed(job: Draft, seen: Observation, source: Source) -> None:
    if (job.now - job.sent_at).total_seconds() >= job.policy.timing.proof_grace_seconds:
        detail = "The provider answered this write, and reading it back does not show it. Reading goes on."
        job.open_review("unconfirmed_write", source, f"{detail} {seen.error}" if seen.error else detail, None)


def _progress(job: Draft, seen: Observation, source: Source) -> None:
    row = job.row
    if sending.is_refetching(job):
        return  # It stays `creating`, since it may yet have to be sent.
    if seen.state is None:
        if seen.status != row.provider_status:
            job.note(source, f"unknown provider status {seen.status!r}; polling goes on")
    elif RANK[seen.state] > RANK[row.state]:
        job.enter(seen.state, source, f"the provider reports {seen.status}")
    else:
        if source == "webhook":
            row.duplicates += 1
        if seen.state != row.state:
            return
    row.provider_status = seen.status


def _confirm(job: Draft, attempt: int, seen: Observation, source: Source, effect: str) -> None:
    create = job.operations["create", attempt]
    if create.state != "confirmed":
        job.mark(create, "confirmed", source, f"the provider reports {seen.status}, {effect}")
        canceling.provider_job_ended(job, attempt, seen, source)
        if seen.state == "completed":
            copying.sweep_if_ended(job)  # A failover may have made the ledger forget a copy of this result.


def _latch(job: Draft, state: EndState, seen: Observation, source: Source) -> None:
    job.row.provider_status = seen.status
    _confirm(job, job.row.attempt, seen, source, "and that end stands")
    if state != "canceled" and seen.status != FORGOTTEN:
        polling.learn(job, source)
    error = None
    if state == "failed":
        message = seen.error or f"The provider reports {seen.status}."
        error = JobError("output_expired" if seen.status == FORGOTTEN else "provider_failed", message)
        job.row.logs = seen.logs
    latch = Latch(state, source, job.now, error, seen.output, seen.payload_key, seen.expires_at, metrics=seen.metrics)
    job.row.latch = replace(latch, lacks_details=True) if seen.lacks_details else latch
    has_output = seen.output is not None or seen.payload_key is not None
    if not (has_output or seen.output_removed):
        billing.count_files(job, 0)
    if state == "completed" and seen.output_removed:
        job.fail(source, JobError("output_expired", "The provider removed the output before it was copied."))
    elif not (has_output or seen.lacks_details):
        job.end(state, source, f"the provider reports {seen.status}, with no output", error)
    else:
        job.drop("poll")
        job.settle_reviews(("provider_unreachable", "unconfirmed_write"), source, "the provider reported an end")
        job.schedule("copy", job.now)


def _after_latch(job: Draft, latch: Latch, seen: Observation, source: Source) -> None:
    if is_end(seen.state) and seen.state != latch.state and seen.status != FORGOTTEN:
        detail = f"The provider first reported {job.row.provider_status}, then {seen.status}. The first end stands."
        job.open_review("conflicting_ends", source, detail, "dismiss", subject=seen.state)
    else:
        job.row.duplicates += 1


def polled(job: Draft, fact: Polled) -> None:
    task, seen = job.held_by(fact.lease_id), fact.observation
    if task is None:
        return
    if job.ended:
        billing.polled(job, task, fact)
        return
    if seen is None:
        _read_failed(job, task, fact)
        return
    job.settle_reviews(("provider_unreachable",), "poll", "the status can be read again")
    if job.overdue and not is_end(seen.state):
        _progress(job, seen, "poll")
        deadlines.end_now(job)
        job.row.logs = seen.logs if job.row.state == "failed" else None
    elif (job.overdue or job.row.cancel_requested) and is_end(seen.state) and not (seen.partial or fact.is_missing):
        # The job is about to be ended, so this end cannot wait for its way through Kafka.
        track(job, job.row.attempt, seen, "deadline" if job.overdue else "cancel")
    elif not (is_end(seen.state) or fact.error):
        polling.found_open(job, task, fact)
    else:
        polling.schedule(job, task.tries + 1, fact.error)
        if fact.is_missing:
            job.tasks["poll"] = replace(job.tasks["poll"], missing_since=task.missing_since)


def _read_failed(job: Draft, task: Task, fact: Polled) -> None:
    """The job may have ended unseen, so failing reads come to notice while its files can still be saved."""
    failing_since, deadline_at = task.failing_since or job.now, job.row.deadline_at
    if deadline_at and (job.now - deadline_at).total_seconds() >= job.policy.timing.end_grace_seconds:
        deadlines.end_now(job)
        return
    if (job.now - failing_since).total_seconds() >= job.policy.unread_seconds_max:
        detail = f"The job's status cannot be read, and its result may expire unseen. Polling goes on: {fact.error}"
        job.open_review("provider_unreachable", "poll", detail, None)
    polling.schedule(job, task.tries + 1, fact.error)
    missing_since = (task.missing_since or job.now) if fact.is_missing else None
    job.tasks["poll"] = replace(job.tasks["poll"], failing_since=failing_since, missing_since=missing_since)


def wait_without_reading(job: Draft) -> None:
    """A provider with no status call: only its webhook, or the deadline, can end the job."""
    if job.overdue:
        deadlines.end_now(job)
    else:
        polling.schedule(job, tries=0)


def poll_now(job: Draft) -> None:
    if "poll" in job.tasks:
        job.make_due("poll")


def cancel_answered(job: Draft, fact: CancelAnswered) -> None:
    if fact.observation and ("create", fact.attempt) in job.operations:
        track(job, fact.attempt, fact.observation, "cancel")
    canceling.answered(job, fact)
    poll_now(job)
