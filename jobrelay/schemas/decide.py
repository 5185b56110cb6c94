"""The one rule. Nothing else moves or ends a job.

creating ──► queued ──► running ──► completed | failed | canceled     (any step may be skipped)
"""

from collections.abc import Callable
from datetime import datetime
from typing import Any

from jobrelay.schemas import facts
from jobrelay.schemas.observation import Observation
from jobrelay.schemas.policy import Policy
from jobrelay.schemas.records import JobRecord, JobRow, Operation
from jobrelay.schemas.rules import (
    binding,
    callbacks,
    canceling,
    copying,
    erasing,
    failing,
    following,
    replaying,
    reviewing,
    sending,
    tracking,
)
from jobrelay.schemas.rules.draft import Changes, Draft
from jobrelay.schemas.states import Source


def decide(job: JobRecord, fact: facts.Fact, now: datetime, policy: Policy) -> Changes:
    """The job after this fact, and what to add to its timeline. Raises `Refusal` for a request it cannot take."""
    draft = Draft(job, now, policy)
    _RULES[type(fact)](draft, fact)
    return draft.changes()


def begin(row: JobRow, policy: Policy) -> Changes:
    """A new job that we are to send."""
    job = Draft(JobRecord(row), row.created_at, policy)
    if row.deadline_seconds:
        job.row.deadline_at = job.after(row.deadline_seconds)
    job.enter("creating", "api", f"a retry of {row.retry_of}" if row.retry_of else "recorded")
    sending.start_attempt(job, "api")
    return job.changes()


def adopt(row: JobRow, seen: Observation, source: Source, policy: Policy) -> Changes:
    """A new job for a provider job that exists: someone else's, or that of the job which it corrects or retries."""
    job = Draft(JobRecord(row), row.created_at, policy)
    if row.deadline_seconds:
        job.row.deadline_at = job.after(row.deadline_seconds)
    borrowed = row.retry_of is not None
    job.enter("creating", source, f"a {row.key_kind} of {row.retry_of}, on its provider job" if borrowed else "adopted")
    job.put(Operation(job_id=row.job_id, kind="create", attempt=1, provider=row.provider, borrowed=borrowed))
    binding.bind(job, 1, seen, source, "adoption")
    return job.changes()


def _claim(job: Draft, fact: facts.Claimed) -> None:
    task = job.tasks.get(fact.kind)
    if task is None or task.due_at > job.now:
        return
    match fact.kind:
        case "submit":
            sending.claim_submit(job, task, fact.lease_id)
        case "deadline":
            sending.claim_deadline(job)
        case "lookup":
            binding.claim_lookup(job, task, fact.lease_id)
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
        sending.become_uncertain(job, "submit", fact.error)
    elif task.kind == "lookup":
        binding.looked_up(
            job,
            facts.LookedUp(fact.job_id, fact.lease_id, (facts.Finding(job.row.attempt, error=fact.error),)),
        )
    elif task.kind == "poll":
        tracking.polled(job, facts.Polled(fact.job_id, fact.lease_id, None, fact.error))
    else:
        job.retry_later(task, fact.error)
        if task.kind == "copy":
            copying.review_if_stalled(job, fact.error)


_RULES: dict[type[facts.Fact], Callable[[Draft, Any], None]] = {
    facts.Claimed: _claim,
    facts.Postponed: _postpone,
    facts.CreateAccepted: binding.create_accepted,
    facts.CreateRefused: sending.create_failed,
    facts.CreateNotSent: sending.create_failed,
    facts.CreateUncertain: sending.create_failed,
    facts.AccountRefuses: sending.account_refuses,
    facts.EarlierJobSeen: following.seen,
    facts.EarlierJobSuperseded: following.superseded,
    facts.ProgressSent: callbacks.progress_sent,
    facts.Superseded: sending.supersede,
    facts.KeyReused: sending.key_reused,
    facts.Observed: binding.observe,
    facts.LookedUp: binding.looked_up,
    facts.Polled: tracking.polled,
    facts.PollRequested: lambda job, _: tracking.poll_now(job),
    facts.CancelRequested: lambda job, _: canceling.request(job),
    facts.CancelAnswered: tracking.cancel_answered,
    facts.FilesStored: copying.stored,
    facts.FilesCopied: copying.copied,
    facts.RuleFailed: failing.rule_failed,
    facts.Swept: copying.swept,
    facts.ReviewResolved: reviewing.resolve,
    facts.CallbackAnswered: callbacks.answered,
    facts.CallbackRequested: lambda job, _: callbacks.send_again(job),
    facts.Erased: erasing.erase,
    facts.Replayed: replaying.observe_again,
    facts.Recovered: replaying.recover,
    facts.MayHaveBeenSent: lambda job, _: replaying.doubt_unsent(job),
}
