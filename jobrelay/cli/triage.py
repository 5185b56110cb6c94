"""What `jobrelay dead-letters` and `jobrelay unmatched` have in common."""

from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from jobrelay.schemas.views import EventsOutcome

ROW_ID_MAX = 2**53

Ids = Annotated[list[int] | None, typer.Argument(metavar="[ID]...", min=1, max=ROW_ID_MAX, help="From `list`.")]
All = Annotated[bool, typer.Option("--all", help="Every one, in place of ids.")]


def require_choice(ids: list[int] | None, everything: bool) -> None:
    if bool(ids) == everything:
        raise typer.BadParameter("Name ids, or give --all.")


def report(outcome: "EventsOutcome", noun: str, summary: str, as_json: bool) -> None:
    """Exits with 1 if any event stays, or was not found."""
    from jobrelay.cli.output import plain, print_json, tell

    if as_json:
        print_json([outcome])
    else:
        for kept in outcome.kept:
            tell(f"{kept.id} stays: {plain(kept.problem)}")
        for missing in outcome.missing:
            tell(f"There is no {noun} {missing}.")
        tell(summary)
    if outcome.kept or outcome.missing:
        raise typer.Exit(1)
