"""`jobrelay review`."""

from typing import TYPE_CHECKING, Annotated

import typer

from jobrelay.cli.options import Json, Limit, Tenant
from jobrelay.schemas.states import ReviewAction

if TYPE_CHECKING:
    from jobrelay.schemas.views import Review

app = typer.Typer(help="See and resolve what jobrelay will not guess at.", no_args_is_help=True)

ReviewId = Annotated[str, typer.Argument(metavar="REVIEW", help="From `review list`.")]


@app.command("list")
def list_reviews(
    resolved: Annotated[bool, typer.Option("--resolved", help="List resolved ones instead.")] = False,
    tenant: Tenant = None,
    limit: Limit = 50,
    as_json: Json = False,
) -> None:
    """List open reviews, oldest job first."""
    from jobrelay.cli.output import print_json, print_table
    from jobrelay.cli.remote import listed
    from jobrelay.client import calls

    reviews = listed(calls.reviews(resolved=resolved, tenant=tenant), limit)
    if as_json:
        return print_json(reviews)
    rows = ((it.review_id, it.tenant, it.reason, it.opened_at, it.recommended) for it in reviews)
    return print_table(("review", "tenant", "reason", "opened", "recommended"), rows, empty="No reviews.")


@app.command()
def show(review_id: ReviewId, as_json: Json = False) -> None:
    """Show a review with its operation and candidates."""
    from jobrelay.cli.remote import connect
    from jobrelay.client import calls

    _print(connect().send(calls.review(review_id)), as_json)


@app.command()
def resolve(
    review_id: ReviewId,
    action: Annotated[ReviewAction, typer.Option(help="`resend` may pay again; the others never do.")],
    reason: Annotated[str, typer.Option(help="Recorded with your key's id.")],
    provider_job_id: Annotated[str | None, typer.Option(help="For `bind`.")] = None,
    as_json: Json = False,
) -> None:
    """Decide a review."""
    from jobrelay.cli.remote import connect
    from jobrelay.client import calls

    _print(connect().send(calls.resolve(review_id, action, reason, provider_job_id)), as_json)


def _print(review: "Review", as_json: bool) -> None:
    from jobrelay.cli.output import plain, print_fields, print_json, print_table

    if as_json:
        return print_json([review])
    operation, resolution = review.operation, review.resolution
    sent = f"sent {plain(operation.sent_at)}" if operation.sent_at else "not sent"
    print_fields(
        {
            "review": review.review_id,
            "job": review.job_id,
            "tenant": review.tenant,
            "reason": f"{review.reason}: {review.detail}",
            "operation": f"create at {review.provider}, attempt {operation.attempt}, {operation.state}, {sent}",
            "actions": ", ".join(review.actions) or None,
            "recommended": None if resolution else review.recommended,
            "resolved": resolution and f"{resolution.action or 'closed'} by {resolution.by}: {resolution.reason}",
            "corrected job": resolution and resolution.corrected_job_id,
        }
    )
    if review.candidates:
        print("\nCandidates")
        rows = [(it.provider_job_id, it.provider_status, it.created_at, it.why) for it in review.candidates]
        print_table(("provider job", "status", "created", "why"), rows, indent="  ")
    return None
