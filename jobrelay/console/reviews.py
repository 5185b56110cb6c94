"""The review queue, one review, and one decision for many."""

from typing import Any, get_args

from msgspec import Struct
from msgspec.structs import asdict
from starlette.responses import Response

from jobrelay.console.context import Context
from jobrelay.console.filters import Paging, Pin, moment
from jobrelay.console.forms import checked, invalid
from jobrelay.console.notices import Notice, with_refusals
from jobrelay.console.templating import counted
from jobrelay.ledger.reads import ReviewFilter
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.requests import BulkDecision, Label, ReviewDecision
from jobrelay.schemas.states import ReviewAction, ReviewReason
from jobrelay.schemas.views import Review
from jobrelay.service.access import require_writer
from jobrelay.service.browsing import PAGE

DEFAULT_REASON = "decided in the console"
BULK_MAX = 500


class Narrowing(Struct, frozen=True):
    reason: ReviewReason | None = None
    provider: Label | None = None
    tenant: Label | None = None


class Queue(Struct, frozen=True):
    resolved: bool = False


def _advice(review: Review, taken: dict[tuple[str, str], str]) -> ReviewAction | None:
    """Recommend a bind only to someone who can see a candidate that is still free."""
    free = [it for it in review.candidates or () if (review.provider, it.provider_job_id) not in taken]
    is_out_of_reach = review.recommended == "bind" and review.reason != "replay_differs" and not free
    return None if is_out_of_reach else review.recommended


async def show_queue(context: Context) -> Response:
    filters, cursor = asdict(context.query(Narrowing)), context.query(Paging).cursor
    resolved, service = context.query(Queue).resolved, context.services.reviews
    reviews = await service.list_reviews(context.caller, ReviewFilter(**filters), resolved, cursor, PAGE)
    taken = await context.browsing.taken_candidates(reviews.items)
    return await context.page(
        "reviews",
        reviews=reviews,
        advice={it.review_id: _advice(it, taken) for it in reviews.items},
        filters=filters,
        reasons=get_args(ReviewReason),
        resolved=resolved,
        cursor=cursor,
    )


async def show(context: Context, review_id: str, problem: Refusal | None = None) -> Response:
    review = await context.services.reviews.get(context.caller, review_id)
    record = await context.services.jobs.get(context.caller, review.job_id)
    taken = await context.browsing.taken_candidates([review])
    return await context.page(
        "review",
        problem.status if problem else 200,
        review=review,
        row=record.row,
        costs=context.services.reviews.costs(record, review_id),
        taken={provider_job_id: job_id for (_, provider_job_id), job_id in taken.items()},
        advice=_advice(review, taken),
        input=await context.browsing.input_of(record),
        filters=asdict(context.query(Narrowing)),
        problem=problem,
        typed=context.form,
        default_reason=DEFAULT_REASON,
    )


async def resolve(context: Context, review_id: str) -> Response:
    service, filters = context.services.reviews, asdict(context.query(Narrowing))
    try:
        decision, review = _decision(context), await service.get(context.caller, review_id)
        # The service takes a repeat of a decision quietly, as a program needs. A person must be told.
        end = None if review.resolution else (await service.resolve(context.caller, review_id, decision)).resolution
        if end is None or end.reason != decision.reason:
            detail = f"It was already resolved, so your decision was not recorded. You wrote: {decision.reason}"
            raise Refusal(409, "review_resolved", detail)
    except Refusal as refusal:
        return await show(context, review_id, refusal)
    return context.done(Notice(f"You resolved the review of {review.job_id} with {end.action}."), "reviews", **filters)


def _reason(context: Context) -> str:
    return context.form.get("reason", "").strip() or DEFAULT_REASON


def _decision(context: Context) -> ReviewDecision:
    """A candidate's button sends its id as `candidate`, and every other button an `action`."""
    form = context.form
    fields = {"action": "bind" if form.get("candidate") else form.get("action"), "reason": _reason(context)}
    if form.get("action") == "bind_typed":
        fields |= {"action": "bind", "provider_job_id": form.get("provider_job_id", "").strip()}
        if not fields["provider_job_id"]:
            raise invalid("Type the provider's id of the job to bind to.")
    return checked({"provider_job_id": form.get("candidate")} | fields, ReviewDecision)


async def preview_many(context: Context) -> Response:
    require_writer(context.caller)
    filters, as_of = asdict(context.query(Narrowing)), moment(context.query(Pin).as_of)
    if as_of is None:
        return context.pinned("decide")
    preview = await context.services.reviews.preview(
        context.caller, ReviewFilter(**filters, until=as_of), None, BULK_MAX
    )
    return await context.page("decide", preview=preview, filters=filters, default_reason=DEFAULT_REASON)


async def resolve_many(context: Context) -> Response:
    form = context.form
    fields = dict[str, Any](action=form.get("action"), reason=_reason(context), review_ids=form.getlist("review"))
    if fields["action"] == "bind":
        fields["provider_job_ids"] = dict(pair.partition(" ")[::2] for pair in form.getlist("candidate"))
        fields["review_ids"] = list(fields["provider_job_ids"]) or fields["review_ids"]
    outcome = await context.services.reviews.resolve_many(context.caller, checked(fields, BulkDecision))
    text = f"You resolved {counted(outcome.resolved, 'review')} with {fields['action']}."
    if outcome.already_resolved:
        text += f" An earlier request had resolved {outcome.already_resolved:,} that way, and its reason stands."
    notice = with_refusals(text, {it.review_id: it.detail for it in outcome.unresolved})
    return context.done(notice, "reviews", **asdict(context.query(Narrowing)))
