"""From a recorded request to a create that was sent, refused or given up unpaid.

An attempt is sent once. The claim marks it `sent` before the call, and it goes back to `pending` only on the lease
holder's own word that nothing was created. If the submitter dies, a lookup falls due, and never a second send.
"""

from msgspec.structs import replace

from jobrelay.lifecycle.draft import Draft, Policy
from jobrelay.lifecycle.facts import (
    AccountRefuses,
    CreateNotSent,
    CreateRefused,
    CreateUncertain,
    KeyReused,
    Superseded,
)
from jobrelay.schemas.observation import FORGOTTEN, Observation
from jobrelay.schemas.records import PARKED, Doubt, JobError, JobRecord, JobRow, Operation, Task
from jobrelay.schemas.states import BLOCKING, EndState, Source

# The first lookup waits for the provider's first webhook, which settles most uncertain creates with one read.
FIRST_LOOKUP_SECONDS = 2
# A busy server may say no for hours, so later tries stay off the timeline.
LOGGED_TRIES_MAX = 10
# A parked task never falls due. Its time only keeps the order in which jobs came.
PARKED_SECONDS = 10**9


def is_unsent(create: Operation) -> bool:
    return create.sent_at is None and create.resource_id is None


def start_attempt(job: Draft, source: Source) -> None:
    row = job.row
    job.put(Operation(job_id=row.job_id, kind="create", attempt=row.attempt, provider=row.provider))
    if may_send(job, source):
        queue(job)


def result_to_refetch(ended: JobRecord, policy: Policy) -> Observation | None:
    """What a retry of this job starts from, if its provider may still have a result that we lack."""
    row, latch, create = ended.row, ended.row.latch, ended.create(ended.row.attempt)
    if create is None or create.resource_id is None:
        return None
    seen = Observation(create.resource_id, row.provider_status or "", handle=create.handle)
    if latch and latch.state == "completed" and (latch.output or latch.payload_key):
        return replace(
            seen, state="completed", output=latch.output, payload_key=latch.payload_key, metrics=latch.metrics
        )
    if latch:
        may_have_result = latch.state == "completed" or (row.provider_status == FORGOTTEN and latch.state == "failed")
    else:
        # The job ended before its provider job, which runs on unless it took a cancel.
        cancels = (op for op in ended.operations if op.kind == "cancel" and op.attempt == row.attempt)
        may_have_result = not any(cancel.state in ("accepted", "confirmed") for cancel in cancels)
    return replace(seen, partial=True) if may_have_result and policy.can_read else None


def is_refetching(job: Draft) -> bool:
    """Whether this is a retry that is trying to fetch the earlier job's result, before it would pay for another."""
    return job.row.key_kind == "retry" and job.create.borrowed


def pay_again(job: Draft, source: Source) -> None:
    """The result that a retry came for is not there, so its second attempt is an ordinary create."""
    row = job.row
    job.note(source, f"the provider has no result for {row.retry_of}, so this job is sent")
    row.latch = row.copied = row.provider_job_id = row.provider_status = None
    job.drop("poll", "copy")
    next_attempt(job, source)


def next_attempt(job: Draft, source: Source) -> None:
    row = job.row
    row.deadline_at = row.deadline_at if row.deadline_seconds else None
    row.attempt += 1
    job.settle_reviews(BLOCKING, source, "a new attempt was started")
    start_attempt(job, source)


def is_forgotten_fallback(row: JobRow, attempt: int | None, provider: str) -> bool:
    """Whether a provider job that names this attempt shows that the job had moved on to that account."""
    is_later_target = provider != row.provider and any(it.provider == provider for it in row.fallbacks)
    return is_later_target and (attempt or 0) >= row.attempt


def catch_up(job: Draft, attempt: int, provider: str) -> None:
    """A provider job shows that a resend or a fallback was made, which a failover then made the ledger forget."""
    row = job.row
    if attempt <= row.attempt and provider in ("", row.provider):
        return
    if job.ended or job.create.resource_id:
        # The job has gone another way since, so this attempt is only recorded, and its provider job canceled.
        forgotten = Operation(job_id=row.job_id, kind="create", attempt=attempt, provider=row.provider, state="failed")
        job.operations.setdefault(("create", attempt), forgotten)
        return
    while provider not in ("", row.provider) and len(row.targets or ()) > 1:
        _next_target(row)
    job.mark(job.create, "failed", "recover", "it had been given up", provider=row.provider)
    row.attempt = max(attempt, row.attempt)
    job.put(Operation(job_id=row.job_id, kind="create", attempt=row.attempt, provider=row.provider))
    become_uncertain(job, "recover", "the ledger had forgotten this send", "restored")


def queue(job: Draft) -> None:
    if job.row.after or job.row.after_all:
        job.schedule("after", job.now)
    else:
        take_turn(job)


def take_turn(job: Draft) -> None:
    """A job whose user has a limit is parked, and `ledger/parking.py` lets it go."""
    if job.owner is None:
        job.schedule("submit", job.now)
    else:
        job.schedule("after", job.after(PARKED_SECONDS), error="It waits for its user's jobs in flight.")
        job.tasks["after"] = replace(job.tasks["after"], lane=PARKED)


def unpark(job: Draft) -> None:
    if (task := job.tasks.get("after")) and task.lane == PARKED:
        job.drop("after")
        job.schedule("submit", job.now)


def may_send(job: Draft, source: Source) -> bool:
    """Check an unsent job. If it must not be sent, end it or put it in review."""
    row = job.row
    if row.cancel_requested:
        end_unsent(job, "canceled", source, "canceled before it was sent")
        return False
    if job.overdue:
        error = JobError("deadline_exceeded", "The deadline passed before the job could be sent.")
        end_unsent(job, "failed", "deadline", error.message, error)
        return False
    if row.superseded and not _sending_was_approved(job):
        job.drop("after", "submit")
        if job.create.state != "needs_review":
            job.mark(job.create, "needs_review", source, "superseded before it was sent")
        detail = "A higher version of the source was submitted before this job was sent. Nothing was paid."
        job.open_review("superseded_unsent", source, detail, "dismiss")
        return False
    return True


def _sending_was_approved(job: Draft) -> bool:
    return any(
        review.reason == "superseded_unsent" and review.resolution and review.resolution.action == "resend"
        for review in job.reviews
    )


def end_unsent(job: Draft, state: EndState, source: Source, why: str, error: JobError | None = None) -> None:
    job.mark(job.create, "failed", source, why)
    job.end(state, source, why, error)


def claim_submit(job: Draft, task: Task, lease_id: str) -> None:
    if not may_send(job, "submit"):
        return
    if job.row.attempt > 1 and _has_fresh_lead(job):
        job.schedule("submit", job.after(FIRST_LOOKUP_SECONDS), task.tries, "A webhook names an earlier attempt.")
        return
    job.mark(job.create, "sent", "submit", _logged(task, "calling the provider"), sent_at=job.now)
    # The lease sits on a lookup task: if the submitter dies, what falls due is a lookup, never a second send.
    job.drop("submit")
    job.lease(replace(task, kind="lookup", lane=None), lease_id)


def _has_fresh_lead(job: Draft) -> bool:
    """The lookup gets one grace time to prove that an earlier create landed after all, which would save a bill."""
    since = job.after(-job.policy.timing.proof_grace_seconds)
    return any(lead.heard_at and lead.heard_at > since for op in job.operations.values() for lead in op.leads)


def _logged(task: Task, why: str) -> str | None:
    return why if task.tries < LOGGED_TRIES_MAX else None


def in_flight(job: Draft) -> bool:
    """Whether a submitter is waiting for the provider's reply to this job's create."""
    return job.create.state == "sent" and job.create.uncertain_since is None


def become_uncertain(job: Draft, source: Source, why: str, doubt: Doubt) -> None:
    create = job.create
    sent_at = create.sent_at or job.now
    job.mark(create, "sent", source, f"outcome unknown: {why}", sent_at=sent_at, uncertain_since=job.now, doubt=doubt)
    if not job.ended:
        job.row.deadline_at = job.row.deadline_at or job.after(job.policy.deadline_for(job.row.model))
    job.drop("after", "submit")
    job.settle_reviews(("superseded_unsent",), source, "the job may have been sent")
    wait = 0 if create.leads else min(FIRST_LOOKUP_SECONDS, job.policy.timing.proof_grace_seconds)
    job.schedule("lookup", job.after(wait), error=why)
    job.tasks["lookup"] = replace(job.tasks["lookup"], missing_since=job.now)


def hand_back_lookup(job: Draft) -> None:
    """End the lookup task, unless some attempt still has a lead to follow or an uncertain create."""
    if any(op.leads or op.uncertain_since for op in job.operations.values()):
        job.schedule("lookup", job.now)
    else:
        job.drop("lookup")


def create_failed(job: Draft, fact: CreateRefused | CreateNotSent | CreateUncertain) -> None:
    task = job.held_by(fact.lease_id)
    if task is None:
        return  # The lease ran out and a lookup has taken over, so this report comes too late.
    if isinstance(fact, CreateUncertain) or job.create.leads:
        become_uncertain(job, "submit", fact.reason, "unanswered")
        return
    if job.ended:
        job.mark(job.create, "failed", "submit", "nothing was created")
    elif _has_fallback(job) and (
        fact.code == "provider_rejected" if isinstance(fact, CreateRefused) else fact.by_provider
    ):
        _fall_back(job, fact.reason)
    elif isinstance(fact, CreateRefused):
        why = "the provider refused the request" if fact.code == "provider_rejected" else "it cannot be sent"
        job.mark(job.create, "failed", "submit", why)
        job.fail("submit", JobError(fact.code, fact.reason))
    elif fact.by_provider and not fact.account_held and _has_outlived_its_account_deadline(job, task):
        message = f"The provider could not be reached for as long as the account's deadline. {fact.reason}"
        end_unsent(job, "failed", "deadline", message, JobError("deadline_exceeded", message))
    else:
        job.row.quota = fact.quota or job.row.quota
        job.mark(job.create, "pending", "submit", _logged(task, f"nothing was created: {fact.reason}"), sent_at=None)
        if may_send(job, "submit"):
            due_at = job.row.created_at if fact.account_held else job.retry_at(task.tries)
            job.schedule("submit", due_at, task.tries + 1, fact.reason)
    hand_back_lookup(job)


def _has_outlived_its_account_deadline(job: Draft, task: Task) -> bool:
    """A gateway may refuse one request for good, and such a job must end too."""
    waited = (job.now - job.row.created_at).total_seconds()
    return (
        task.tries >= LOGGED_TRIES_MAX and not job.row.deadline_at and waited > job.policy.deadline_for(job.row.model)
    )


def _has_fallback(job: Draft) -> bool:
    """After a first attempt, the provider may hold a job of ours, which only its own account can find."""
    return len(job.row.targets or ()) > 1 and job.row.attempt == 1


def _next_target(row: JobRow) -> None:
    row.targets = (row.targets or ())[1:]
    row.provider, row.model, row.quota = row.targets[0].provider, row.targets[0].model, None


def _fall_back(job: Draft, reason: str) -> None:
    row = job.row
    _next_target(row)
    why = f"nothing was created, so it falls back to {row.provider}: {reason}"
    job.mark(job.create, "pending", "submit", why, sent_at=None, provider=row.provider)
    job.drop("submit")
    if may_send(job, "submit"):
        job.schedule("submit", job.now)


def account_refuses(job: Draft, fact: AccountRefuses) -> None:
    if "submit" in job.tasks and job.row.provider == fact.provider and _has_fallback(job):
        _fall_back(job, fact.reason)


def supersede(job: Draft, fact: Superseded) -> None:
    if job.row.superseded:
        return
    job.row.superseded = True
    job.note("api", f"superseded by version {fact.by_version}")
    if not job.ended and is_unsent(job.create) and not fact.may_have_been_sent:
        may_send(job, "api")


def key_reused(job: Draft, fact: KeyReused) -> None:
    if any(review.reason == "key_conflict" and review.resolution is None for review in job.reviews):
        return
    detail = "This job's key came again with another request. That request was refused, and nothing was paid."
    job.open_review("key_conflict", "api", detail, "dismiss", subject=fact.request_hash)
