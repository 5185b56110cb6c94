"""The one function that moves a job, and the two that begin one. docs/architecture.md draws the states.

It is pure: the same job, fact and time give the same changes. The ledger calls it under the job's row lock, so facts
that race, such as a webhook, a poll and a cancel, are applied one after another, and the first confirmed end stands.
A fact may come twice, late or from a worker that has lost its lease, and every rule must be safe then.
"""

from datetime import datetime
from typing import assert_never

from jobrelay.lifecycle import facts
from jobrelay.lifecycle.draft import Changes, Draft, Policy
from jobrelay.lifecycle.pricing import quoted
from jobrelay.lifecycle.rules import (
    billing,
    binding,
    callbacks,
    canceling,
    copying,
    deadlines,
    doubting,
    erasing,
    failing,
    following,
    polling,
    replaying,
    reviewing,
    sending,
    tracking,
)
from jobrelay.schemas.observation import Observation
from jobrelay.schemas.records import JobRecord, JobRow, Operation
from jobrelay.schemas.states import Source


def decide(job: JobRecord, fact: facts.Fact, now: datetime, policy: Policy) -> Changes:
    """The job after this fact, and what to add to its timeline. Raises `Refusal` for a request it cannot take."""
    draft = Draft(job, now, policy)
    _apply(draft, fact)
    if not isinstance(fact, facts.RuleFailed):
        deadlines.watch(draft)
        billing.watch(draft)
    return draft.changes()


def begin(row: JobRow, policy: Policy) -> Changes:
    """A new job that we are to send."""
    job = Draft(JobRecord(row), row.created_at, policy)
    if row.deadline_seconds:
        job.row.deadline_at = job.after(row.deadline_seconds)
    job.enter("creating", "api", f"a retry of {row.retry_of}" if row.retry_of else "recorded")
    sending.start_attempt(job, "api")
    deadlines.watch(job)
    billing.watch(job)
    return job.changes()


def adopt(row: JobRow, seen: Observation, source: Source, policy: Policy) -> Changes:
    """A new job for a provider job that exists: someone else's, or that of the job which it corrects or retries."""
    job = Draft(JobRecord(row), row.created_at, policy)
    if row.deadline_seconds:
        job.row.deadline_at = job.after(row.deadline_seconds)
    borrowed = row.retry_of is not None
    job.enter("creating", source, f"a {row.key_kind} of {row.retry_of}, on its provider job" if borrowed else "adopted")
    job.put(Operation(job_id=row.job_id, kind="create", attempt=1, provider=row.provider, borrowed=borrowed))
    if not borrowed:
        job.row.billing = quoted(row, None, lambda _: policy.prices)
    binding.bind(job, 1, seen, source, "adoption")
    deadlines.watch(job)
    billing.watch(job)
    return job.changes()


def _apply(job: Draft, fact: facts.Fact) -> None:
    """The facts that every job meets come first."""
    match fact:
        case facts.Replayed():
            replaying.observe_again(job, fact)
        case facts.Observed():
            binding.observe(job, fact)
        case facts.Claimed():
            _claim(job, fact)
        case facts.CreateAccepted():
            # It needs no lease, because the reply is proof however late it comes.
            sending.catch_up(job, fact.attempt, fact.provider)
            binding.bind(job, fact.attempt, fact.observation, "submit", "the provider's reply")
        case facts.FilesCopied():
            copying.copied(job, fact)
        case facts.Polled():
            tracking.polled(job, fact)
        case facts.CreateRefused() | facts.CreateNotSent() | facts.CreateUncertain():
            sending.create_failed(job, fact)
        case facts.LookedUp():
            doubting.looked_up(job, fact)
        case facts.FilesStored():
            copying.stored(job, fact)
        case facts.Postponed():
            _postpone(job, fact)
        case facts.AccountRefuses():
            sending.account_refuses(job, fact)
        case facts.Superseded():
            sending.supersede(job, fact)
        case facts.KeyReused():
            sending.key_reused(job, fact)
        case facts.EarlierJobSeen():
            following.seen(job, fact)
        case facts.UserHasRoom():
            sending.unpark(job)
        case facts.EarlierJobSuperseded():
            following.superseded(job, fact)
        case facts.Awaited():
            polling.awaited(job, fact.seconds)
        case facts.PollRequested():
            tracking.poll_now(job)
        case facts.CancelRequested():
            canceling.request(job)
        case facts.CancelAnswered():
            tracking.cancel_answered(job, fact)
        case facts.CallbackRequested():
            callbacks.send_again(job)
        case facts.CallbackAnswered():
            callbacks.answered(job, fact)
        case facts.ProgressSent():
            callbacks.progress_sent(job, fact)
        case facts.ReviewResolved():
            reviewing.resolve(job, fact)
        case facts.Swept():
            copying.swept(job, fact)
        case facts.FilesExpired():
            erasing.expire_files(job)
        case facts.Erased():
            erasing.erase(job, fact)
        case facts.Corrected():
            replaying.corrected(job, fact)
        case facts.Recovered():
            replaying.recover(job, fact)
        case facts.MayHaveBeenSent():
            replaying.doubt_unsent(job)
        case facts.Displaced():
            replaying.displace(job, fact)
        case facts.RuleFailed():
            failing.rule_failed(job, fact)
        case _:
            assert_never(fact)


def _claim(job: Draft, fact: facts.Claimed) -> None:
    task = job.tasks.get(fact.kind)
    if task is None or task.due_at > job.now:
        return
    match fact.kind:
        case "submit":
            sending.claim_submit(job, task, fact.lease_id)
        case "deadline":
            deadlines.claim(job)
        case "lookup":
            doubting.claim_lookup(job, task, fact.lease_id)
        case "cancel":
            canceling.claim(job, task, fact.lease_id)
        case "copy":
            copying.claim(job, task, fact.lease_id)
        case "poll" if not job.policy.can_read:
            tracking.wait_without_reading(job)
        case _:
            job.lease(task, fact.lease_id)


def _postpone(job: Draft, fact: facts.Postponed) -> None:
    task = job.held_by(fact.lease_id)
    if task is None:
        if job.row.latch:
            copying.sweep_if_ended(job)
    elif task.kind == "lookup" and sending.in_flight(job):
        sending.become_uncertain(job, "submit", fact.error, "unanswered")
    elif task.kind == "lookup":
        failed = (facts.Finding(it.attempt, error=fact.error) for it in job.operations.values() if it.kind == "create")
        doubting.looked_up(job, facts.LookedUp(fact.job_id, fact.lease_id, tuple(failed)))
    elif task.kind == "poll":
        tracking.polled(job, facts.Polled(fact.job_id, fact.lease_id, None, fact.error))
    else:
        job.retry_later(task, fact.error)
        if task.kind == "copy":
            copying.review_if_stalled(job, fact.error)
