"""`jobrelay review`."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from jobrelay.cli.options import Json, Limit, Provider, Tenant, time_span
from jobrelay.schemas.errors import JobrelayError
from jobrelay.schemas.states import ReviewAction, ReviewReason

if TYPE_CHECKING:
    from jobrelay.schemas.views import Review, ReviewPreview

app = typer.Typer(help="See and resolve what jobrelay will not guess at.", no_args_is_help=True)

ReviewId = Annotated[str, typer.Argument(metavar="REVIEW", help="From `review list`.")]
Action = Annotated[ReviewAction, typer.Option(help="`resend` may pay again; the others never do.")]
Why = Annotated[str, typer.Option(help="Recorded with your key's name and id.")]
Reason = Annotated[ReviewReason | None, typer.Option(metavar="REASON", help="Only this reason's, such as no_proof.")]
Since = Annotated[str | None, typer.Option(metavar="TIME", help="Only those opened since a time, or an age: 12h.")]
Until = Annotated[str | None, typer.Option(metavar="TIME", help="Only those opened before a time, or an age.")]

# So many are answered well within the client's timeout. Each bind waits for a read at the provider.
REVIEWS_A_CALL = 1000
BINDS_A_CALL = 20


@app.command("list")
def list_reviews(
    resolved: Annotated[bool, typer.Option("--resolved", help="List resolved ones instead.")] = False,
    reason: Reason = None,
    provider: Provider = None,
    since: Since = None,
    until: Until = None,
    tenant: Tenant = None,
    limit: Limit = 50,
    as_json: Json = False,
) -> None:
    """List open reviews, oldest job first."""
    from jobrelay.cli.output import print_json, print_table
    from jobrelay.cli.remote import listed
    from jobrelay.client import calls

    call = calls.reviews(resolved=resolved, reason=reason, provider=provider, tenant=tenant, **time_span(since, until))
    # One may be resolved while its page is being read.
    reviews = (it for it in listed(call, limit) if (it.resolution is not None) == resolved)
    if as_json:
        return print_json(reviews)
    rows = ((it.review_id, it.tenant, it.reason, it.opened_at, *_verdict(it)) for it in reviews)
    verdict = ("decision", "resolved", "by", "why") if resolved else ("recommended",)
    return print_table(("review", "tenant", "reason", "opened", *verdict), rows, empty="No reviews.")


def _verdict(review: "Review") -> tuple[object, ...]:
    end = review.resolution
    return (end.action or "closed", end.at, end.by, end.reason) if end else (review.recommended,)


@app.command()
def show(review_id: ReviewId, as_json: Json = False) -> None:
    """Show a review with its operation and candidates."""
    from jobrelay.cli.remote import connect
    from jobrelay.client import calls

    _print(connect().send(calls.review(review_id)), as_json)


@app.command()
def resolve(
    review_id: ReviewId,
    action: Action,
    reason: Why,
    provider_job_id: Annotated[str | None, typer.Option(help="For `bind`.")] = None,
    as_json: Json = False,
) -> None:
    """Decide a review."""
    from jobrelay.cli.remote import connect
    from jobrelay.client import calls

    _print(connect().send(calls.resolve(review_id, action, reason, provider_job_id)), as_json)


@app.command()
def preview(
    reason: Reason = None,
    provider: Provider = None,
    since: Since = None,
    until: Until = None,
    tenant: Tenant = None,
    save: Annotated[Path | None, typer.Option(metavar="FILE", help="Keep the preview for `review apply`.")] = None,
    as_json: Json = False,
) -> None:
    """Show which open reviews match, and what each action would cost. It changes nothing."""
    import msgspec

    from jobrelay.cli.output import print_fields, print_json, print_table
    from jobrelay.cli.remote import connect
    from jobrelay.client import calls

    client, filters = connect(), {"reason": reason, "provider": provider, "tenant": tenant, **time_span(since, until)}
    whole = client.send(calls.preview_reviews(**filters))
    while whole.next_cursor:
        _extend(whole, client.send(calls.preview_reviews(cursor=whole.next_cursor, **filters)))
    try:
        if save:
            save.write_bytes(msgspec.json.encode(whole))
    except OSError as error:
        raise JobrelayError(f"Cannot write {save}: {error.strerror}.") from None
    if as_json:
        return print_json([whole])
    reasons, providers = (
        ", ".join(f"{name} {count}" for name, count in counts.items()) or None
        for counts in (whole.by_reason, whole.by_provider)
    )
    print_fields({"reviews": str(len(whole.review_ids)), "reasons": reasons, "accounts": providers})
    print()
    rows = [(action, *msgspec.structs.astuple(cost)) for action, cost in whole.actions.items() if cost.reviews]
    return print_table(("action", "resolves", "paid creates", "may pay twice", "ends jobs"), rows)


def _extend(whole: "ReviewPreview", page: "ReviewPreview") -> None:
    whole.review_ids += page.review_ids
    whole.provider_job_ids |= page.provider_job_ids
    whole.by_reason = Counter(whole.by_reason) + Counter(page.by_reason)
    whole.by_provider = Counter(whole.by_provider) + Counter(page.by_provider)
    whole.next_cursor = page.next_cursor
    for action, cost in whole.actions.items():
        for name in cost.__struct_fields__:
            setattr(cost, name, getattr(cost, name) + getattr(page.actions[action], name))


@app.command()
def apply(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="From `review preview --save`.")],
    action: Action,
    reason: Why,
    as_json: Json = False,
) -> None:
    """Decide exactly the reviews of a preview. Safe to rerun. Exits with 1 if any could not be resolved."""
    import msgspec

    from jobrelay.cli.output import print_json, print_table
    from jobrelay.cli.remote import connect
    from jobrelay.client import calls
    from jobrelay.schemas.views import BulkOutcome, ReviewPreview

    try:
        previewed = msgspec.json.decode(file.read_bytes(), type=ReviewPreview)
    except OSError as error:
        raise JobrelayError(f"Cannot read {file}: {error.strerror}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise JobrelayError(f"{file} is not from `review preview --save`: {error}.") from None
    client, total = connect(), BulkOutcome()
    size, candidates = (BINDS_A_CALL, previewed.provider_job_ids) if action == "bind" else (REVIEWS_A_CALL, {})
    for start in range(0, len(previewed.review_ids), size):
        ids = previewed.review_ids[start : start + size]
        outcome = client.send(
            calls.resolve_many(ids, action, reason, {it: candidates[it] for it in candidates.keys() & ids})
        )
        total.resolved += outcome.resolved
        total.already_resolved += outcome.already_resolved
        total.unresolved += outcome.unresolved
    if as_json:
        print_json([total])
    else:
        print(f"{total.resolved} resolved, {total.already_resolved} already resolved, {len(total.unresolved)} not.")
        print_table(("review", "code", "why"), [(it.review_id, it.code, it.detail) for it in total.unresolved])
    if total.unresolved:
        raise typer.Exit(1)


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
            "resolved at": resolution and resolution.at,
            "corrected job": resolution and resolution.corrected_job_id,
        }
    )
    if review.candidates:
        print("\nCandidates")
        rows = [(it.provider_job_id, it.provider_status, it.created_at, it.why) for it in review.candidates]
        print_table(("provider job", "status", "created", "why"), rows, indent="  ")
    return None
