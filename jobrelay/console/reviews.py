"""The review queue."""

from msgspec import Struct
from starlette.responses import Response

from jobrelay.console.visit import Visit, checked, go_to
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.requests import Label, ReviewDecision
from jobrelay.service.browsing import PAGE

DEFAULT_REASON = "decided in the console"


class Queue(Struct, frozen=True):
    resolved: bool = False
    cursor: Label | None = None


async def show_queue(visit: Visit) -> Response:
    queue = visit.query(Queue)
    reviews = await visit.services.reviews.list_reviews(visit.caller, None, queue.resolved, queue.cursor, PAGE)
    return await visit.page("reviews", reviews=reviews, queue=queue)


async def show(visit: Visit, review_id: str, problem: Refusal | None = None) -> Response:
    review = await visit.services.reviews.get(visit.caller, review_id)
    record = await visit.services.jobs.get(visit.caller, review.job_id)
    return await visit.page(
        "review",
        problem.status if problem else 200,
        review=review,
        row=record.row,
        input=await visit.browsing.input_of(record),
        problem=problem,
        typed=visit.form,
        default_reason=DEFAULT_REASON,
    )


async def resolve(visit: Visit, review_id: str) -> Response:
    """A candidate's button sends its id as `candidate`, and every other button an `action`."""
    form = visit.form
    action = "bind" if form.get("candidate") else form.get("action")
    fields = {"action": action, "reason": form.get("reason", "").strip() or DEFAULT_REASON}
    if action == "bind":
        fields["provider_job_id"] = form.get("candidate") or form.get("provider_job_id", "").strip()
    try:
        await visit.services.reviews.resolve(visit.caller, review_id, checked(fields, ReviewDecision))
    except Refusal as refusal:
        return await show(visit, review_id, refusal)
    return go_to("reviews", done="resolve")
