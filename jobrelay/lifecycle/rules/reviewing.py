"""A person's decision on a review item."""

from msgspec.structs import replace

from jobrelay.lifecycle.draft import Draft
from jobrelay.lifecycle.facts import ReviewResolved
from jobrelay.lifecycle.rules import binding, canceling, copying, doubting, sending
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.records import JobError, Resolution, ReviewRow
from jobrelay.schemas.states import REVIEW_ACTIONS, ErrorCode


def resolve(job: Draft, fact: ReviewResolved) -> None:
    review = next((review for review in job.reviews if review.review_id == fact.review_id), None)
    if review is None:
        raise Refusal(404, "review_not_found", f"There is no review {fact.review_id}.")
    if review.resolution:
        if not _repeats(job, review.resolution, fact):
            how = f"{review.resolution.by}: {review.resolution.reason}"
            raise Refusal(409, "review_resolved", f"This review is already resolved ({how}).")
        return
    _check(job, review, fact)
    job.close_review(review, "review", Resolution(fact.action, fact.by, fact.reason, job.now, fact.corrected_job_id))
    if review.reason == "replay_differs":
        return  # An end never changes. `bind` has made a corrected job beside this one.
    if review.reason == "superseded_unsent":
        _settle_unsent(job, fact)
    elif fact.action == "bind" and fact.observation:
        binding.bind(job, job.row.attempt, fact.observation, "review", "a review")
    elif fact.action == "resend":
        doubting.abandon(job, "review", "given up for a new attempt")
        sending.next_attempt(job, "review")
    elif fact.action == "fail":
        _fail(job, review, fact)
    elif review.reason == "host_not_allowed" and job.row.latch:
        job.row.latch = replace(job.row.latch, keep_foreign_links=True)
        job.schedule("copy", job.now, job.tasks["copy"].tries + 1)


def _repeats(job: Draft, resolution: Resolution, fact: ReviewResolved) -> bool:
    same_job = fact.observation is None or fact.observation.provider_job_id == job.row.provider_job_id
    return resolution.action == fact.action and same_job


def _check(job: Draft, review: ReviewRow, fact: ReviewResolved) -> None:
    allowed = REVIEW_ACTIONS[review.reason]
    is_in_doubt = job.create.uncertain_since and review.attempt == job.row.attempt and not job.ended
    if review.reason == "result_mismatch" and not is_in_doubt:
        allowed = ("dismiss",)
    if fact.action not in allowed:
        raise Refusal(409, "action_not_allowed", f"This review can be resolved with: {', '.join(allowed)}.")
    if fact.action == "bind" and fact.observation is None and fact.corrected_job_id is None:
        raise Refusal(400, "invalid_request", "`bind` needs a provider_job_id.")


def _settle_unsent(job: Draft, fact: ReviewResolved) -> None:
    if fact.action == "resend":
        job.mark(job.create, "pending", "review", "to be sent although superseded")
        sending.queue(job)
    elif fact.action == "fail":
        sending.end_unsent(job, "failed", "review", fact.reason, JobError("failed_by_review", fact.reason))
    else:
        sending.end_unsent(job, "canceled", "review", "superseded before it was sent")


def _fail(job: Draft, review: ReviewRow, fact: ReviewResolved) -> None:
    if job.row.latch:
        code: ErrorCode = "output_rejected" if review.reason == "host_not_allowed" else "failed_by_review"
        copying.give_up(job, "review", JobError(code, fact.reason))
        return
    if job.row.provider_job_id:
        canceling.cancel_at_provider(job, job.row.attempt, "review", "the job was failed in review")
    else:
        doubting.abandon(job, "review", "given up in review")
    job.fail("review", JobError("failed_by_review", fact.reason))
