"""`jobrelay unmatched`. These commands call the API with an operator's key."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from jobrelay.cli.options import Json, Limit
from jobrelay.cli.triage import All, Ids, report, require_choice

if TYPE_CHECKING:
    from jobrelay.client.protocol import Call
    from jobrelay.schemas.views import EventsOutcome

app = typer.Typer(help="See, retry and discard verified webhooks that belong to no job.", no_args_is_help=True)


@app.command("list")
def list_events(limit: Limit = 50, as_json: Json = False) -> None:
    """List verified webhooks that belong to no job, newest first."""
    from jobrelay.cli.output import print_json, print_table
    from jobrelay.cli.remote import listed
    from jobrelay.client import calls

    events = listed(calls.unmatched_events(), limit)
    if as_json:
        return print_json(events)
    rows = ((it.id, it.provider, it.provider_job_id, it.provider_status, it.received_at) for it in events)
    return print_table(("id", "provider", "provider job", "status", "received"), rows, empty="No unmatched events.")


@app.command()
def retry(
    event_ids: Ids = None,
    everything: All = False,
    adopt_into: Annotated[
        str | None, typer.Option(metavar="TENANT", help="Make jobs of this tenant for those that still have none.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Apply events whose job is known by now, or adopt them. Exits with 1 if any stays."""
    from jobrelay.client import calls

    outcome = _send(partial(calls.retry_unmatched_events, adopt_into=adopt_into), event_ids, everything)
    report(outcome, "unmatched event", f"{len(outcome.cleared)} applied, {len(outcome.kept)} still unmatched.", as_json)


@app.command()
def discard(event_ids: Ids = None, everything: All = False, as_json: Json = False) -> None:
    """Give unmatched events up. No replay brings them back."""
    from jobrelay.client import calls

    outcome = _send(calls.discard_unmatched_events, event_ids, everything)
    report(outcome, "unmatched event", f"{len(outcome.cleared)} discarded.", as_json)


def _send(
    call_for: Callable[[list[int]], "Call[EventsOutcome]"], event_ids: list[int] | None, everything: bool
) -> "EventsOutcome":
    from jobrelay.cli.output import progress_bar
    from jobrelay.cli.remote import connect, listed
    from jobrelay.client import calls
    from jobrelay.schemas.requests import BULK_EVENTS_MAX
    from jobrelay.schemas.views import EventsOutcome

    require_choice(event_ids, everything)
    chosen = sorted(set(event_ids or (event.id for event in listed(calls.unmatched_events(), 0))))
    client, total = connect(), EventsOutcome()
    with progress_bar() as progress:
        bar = progress.add_task("Events", total=len(chosen))
        for start in range(0, len(chosen), BULK_EVENTS_MAX):
            part = chosen[start : start + BULK_EVENTS_MAX]
            outcome = client.send(call_for(part))
            total.cleared += outcome.cleared
            total.kept += outcome.kept
            total.missing += outcome.missing
            progress.advance(bar, len(part))
    return total
