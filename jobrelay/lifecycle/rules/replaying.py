"""Facts from the topics, read again. None of them pays, changes an end or revives an erased job."""

from msgspec.structs import replace

from jobrelay.lifecycle.draft import Draft, Policy
from jobrelay.lifecycle.facts import Corrected, Displaced, Recovered, Replayed
from jobrelay.lifecycle.rules import billing, binding, canceling, sending
from jobrelay.schemas.observation import FORGOTTEN, Observation
from jobrelay.schemas.records import JobRecord, Operation, PublishedJob, ReviewRow
from jobrelay.schemas.states import BLOCKING, RANK, OperationState, is_end

# Recovery takes every published field as it is, but for these, which have rules of their own below.
_DECIDED = {"state", "finished_at", "error", "output", "latch", "erased_at", "superseded", "cancel_requested"}
# With `kafka.keep_inputs` off, the callback's URL is published as null, which must not replace the ledger's.
_RECOVERED_FIELDS = [name for name in PublishedJob.__struct_fields__ if name not in {*_DECIDED, "callback_url"}]


def observe_again(job: Draft, fact: Replayed) -> None:
    row, seen = job.row, fact.observation
    if row.erased_at or seen.state is None:
        return
    is_of_its_end = job.ended and seen.provider_job_id == row.provider_job_id
    if is_of_its_end and (row.corrected_by or (not fact.is_recovery and _review_misreading(job, fact))):
        return
    # An old event was counted when it came, and says nothing of the provider's status now.
    duplicates, state, status = row.duplicates, row.state, row.provider_status
    binding.observe(job, fact)
    row.duplicates = duplicates
    if row.state == state and not row.latch:
        row.provider_status = status or row.provider_status


def _review_misreading(job: Draft, fact: Replayed) -> bool:
    """Keep what a correction needs in a review. Returns whether the event shows that the job's end was misread."""
    seen, difference = fact.observation, _difference(job, fact)
    result = seen if is_end(seen.state) and not seen.partial and seen.status != FORGOTTEN else None
    if difference:
        job.open_review("replay_differs", "replay", difference, "bind")
    review = open_misreading(job.reviews)
    if review and difference and (result or not review.result):
        logged_output = None if result and result.output == fact.logged_output else fact.logged_output
        job.put_review(replace(review, result=result, logged_output=logged_output))
    elif review and result and not review.result and job.row.latch and result.state != job.row.latch.state:
        job.put_review(replace(review, result=result))  # Progress was taken for an end, and this is the real one.
    return difference is not None


def open_misreading(reviews: tuple[ReviewRow, ...]) -> ReviewRow | None:
    return next((it for it in reviews if it.reason == "replay_differs" and it.resolution is None), None)


def result_to_correct_with(job: JobRecord, review: ReviewRow, policy: Policy) -> Observation | None:
    """What a correction starts from. If the log holds no end, it polls for one, unless its provider cannot be asked."""
    row, create = job.row, job.create(job.row.attempt)
    if review.result is None and not policy.can_read:
        return None
    result = review.result or Observation(row.provider_job_id or "", row.provider_status or "", "running")
    return replace(result, handle=result.handle or (create.handle if create else None))


def corrected(job: Draft, fact: Corrected) -> None:
    if job.row.corrected_by is None:
        job.row.corrected_by = fact.correction_id
        job.note("review", f"corrected by {fact.correction_id}")
        billing.read_again(job, next((it.result for it in job.reviews if it.result), None))
        job.settle_reviews(("conflicting_ends",), "review", "the job was corrected")


def _difference(job: Draft, fact: Replayed) -> str | None:
    row, seen = job.row, fact.observation
    if row.latch is None:
        if seen.state == "completed" and (seen.output or seen.payload_key):
            return f"The job ended as {row.state}, and the log holds a result from its provider."
    elif seen.status == row.provider_status and seen.state != row.latch.state:
        return f"The status {seen.status} was read as {row.latch.state}. Today's adapter reads it as {seen.state}."
    elif fact.output_changed and (fact.source, seen.state) == (row.latch.source, row.latch.state):
        return "Today's adapter reads another output from the event that ended this job."
    return None


def recover(job: Draft, fact: Recovered) -> None:
    """Bring a job up to a state that subscribers have already seen."""
    row, published = job.row, fact.row
    is_new = not job.operations
    if not is_new and RANK[fact.state] <= RANK[row.state]:
        return
    for name in _RECOVERED_FIELDS:
        setattr(row, name, getattr(published, name))
    row.superseded |= published.superseded
    row.cancel_requested |= published.cancel_requested
    row.copied = None
    # An open job's latch was published without its output, so its end is read again.
    row.latch = published.latch if is_end(fact.state) else None
    _recover_create(job, fact)
    job.drop("after", "submit", "lookup", "copy")
    sending.hand_back_lookup(job)
    job.settle_reviews(BLOCKING, "recover", "the topics know more")
    if is_end(fact.state):
        row.output, job.assets = published.output, fact.assets or ()
        job.end(fact.state, "recover", "as it was published", published.error)
        row.finished_at = published.finished_at
        if fact.assets is None:
            # A sweep would delete every object that the ledger does not name.
            job.note("recover", "its files were too many for an event; they stay in the store, unnamed")
        elif not is_new:
            job.schedule("sweep", job.now)
        return
    job.enter(fact.state, "recover", "as it was published")
    if row.provider_job_id:
        job.schedule("poll", job.now)
    else:
        sending.queue(job)
    if row.provider_job_id and row.cancel_requested:
        canceling.cancel_at_provider(job, row.attempt, "recover", "the caller had asked")


def _recover_create(job: Draft, fact: Recovered) -> None:
    row = job.row
    for earlier in list(job.operations.values()):
        if earlier.kind == "create" and earlier.attempt < row.attempt and earlier.resource_id is None:
            # An uncertain one is still searched for, since only that finds its bill or frees its reserve.
            job.put(replace(earlier, state="failed"))
    state: OperationState = "failed" if is_end(fact.state) else "pending"
    if row.provider_job_id:
        state = "confirmed" if row.latch else "accepted"
    may_be_billed = state == "failed" and (row.billing is None or row.billing.cost is None)
    job.put(
        Operation(
            job_id=row.job_id,
            kind="create",
            attempt=row.attempt,
            provider=row.provider,
            state=state,
            resource_id=row.provider_job_id,
            handle=fact.handle,
            borrowed=fact.borrowed or row.key_kind == "correction",
            doubt="restored" if may_be_billed else None,
        )
    )


def displace(job: Draft, fact: Displaced) -> None:
    if not job.ended and sending.is_unsent(job.create):
        sending.end_unsent(job, "canceled", "recover", f"its key belongs to {fact.first_job_id}, which was recovered")
    else:
        detail = f"Its key belongs to {fact.first_job_id}, which was recovered. The provider may have billed both."
        job.open_review("duplicate", "recover", detail, "dismiss", fact.first_job_id)


def doubt_unsent(job: Draft) -> None:
    if not job.ended and sending.is_refetching(job):
        sending.pay_again(job, "recover")  # It may have found the result gone, and been sent.
    if not job.ended and sending.is_unsent(job.create) and job.create.state == "pending":
        job.put(replace(job.create, sent_at=job.row.created_at))
        sending.become_uncertain(job, "recover", "the ledger was restored, and may have forgotten the send", "restored")
    elif not job.ended and sending.in_flight(job):
        sending.become_uncertain(job, "recover", "the ledger was restored, and may lack the reply", "restored")
    elif not job.ended and job.create.uncertain_since:
        # It may have been sent again since, so a proof of absence must now reach up to this moment.
        job.put(replace(job.create, uncertain_since=job.now, doubt="restored"))
