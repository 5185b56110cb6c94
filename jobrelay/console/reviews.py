"""The review queue."""

from msgspec import Struct
from starlette.responses import Response

from jobrelay.console.context import Context, checked, go_to
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.requests import Label, ReviewDecision
from jobrelay.service.browsing import PAGE

DEFAULT_REASON = "decided in the console"


class Queue(Struct, frozen=True):
    resolved: bool = False
    cursor: Label | None = None


async def show_queue(context: Context) -> Response:
    queue = context.query(Queue)
    reviews = await context.services.reviews.list_reviews(context.caller, None, queue.resolved, queue.cursor, PAGE)
    return await context.page("reviews", reviews=reviews, queue=queue)


async def show(context: Context, review_id: str, problem: Refusal | None = None) -> Response:
    review = await context.services.reviews.get(context.caller, review_id)
    record = await context.services.jobs.get(context.caller, review.job_id)
    return await context.page(
        "review",
        problem.status if problem else 200,
        review=review,
        row=record.row,
        input=await context.browsing.input_of(record),
        problem=problem,
        typed=context.form,
        default_reason=DEFAULT_REASON,
    )


async def resolve(context: Context, review_id: str) -> Response:
    """A candidate's button sends its id as `candidate`, and every other button an `action`."""
    form = context.form
    action = "bind" if form.get("candidate") else form.get("action")
    fields = {"action": action, "reason": form.get("reason", "").strip() or DEFAULT_REASON}
    if action == "bind":
        fields["provider_job_id"] = form.get("candidate") or form.get("provider_job_id", "").strip()
    try:
        await context.services.reviews.resolve(context.caller, review_id, checked(fields, ReviewDecision))
    except Refusal as refusal:
        return await show(context, review_id, refusal)
    return go_to("reviews", done="resolve")
