"""`jobrelay dead-letters`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from jobrelay.cli.options import Config, Json, Limit
from jobrelay.cli.triage import ROW_ID_MAX, All, Ids, report, require_choice
from jobrelay.schemas.actions import by_command

if TYPE_CHECKING:
    from jobrelay.ledger.database import Database
    from jobrelay.ledger.dead_letters import DeadLetter
    from jobrelay.schemas.views import EventsOutcome

app = typer.Typer(help="See, retry and discard events that could not be applied.", no_args_is_help=True)


def _fields(letter: "DeadLetter") -> dict[str, Any]:
    return {"id": letter.id, "created_at": letter.created_at, "job_id": letter.job_id, "problem": letter.problem}


@app.command("list")
def list_letters(limit: Limit = 50, config: Config = None, as_json: Json = False) -> None:
    """List dead letters, oldest first."""
    from jobrelay.cli.output import print_json, print_table
    from jobrelay.cli.setup import with_database
    from jobrelay.ledger import dead_letters

    async def first_ones(database: "Database") -> list[dict[str, Any]]:
        pages = dead_letters.pages(database, await dead_letters.ids(database, limit or None))
        return [_fields(letter) async for page in pages for letter in page]

    letters = with_database(config, first_ones)
    if as_json:
        return print_json(letters)
    return print_table(
        ("id", "kept", "job", "problem"), (list(it.values()) for it in letters), empty="No dead letters."
    )


@app.command()
def show(
    letter_id: Annotated[int, typer.Argument(metavar="ID", min=1, max=ROW_ID_MAX, help="From `dead-letters list`.")],
    config: Config = None,
    as_json: Json = False,
) -> None:
    """Show a dead letter with its record."""
    from jobrelay.cli.output import print_fields, print_json
    from jobrelay.cli.setup import with_database
    from jobrelay.ledger import dead_letters

    letter = with_database(config, lambda database: dead_letters.get(database, letter_id))
    fields = _fields(letter) | {"record": letter.text}
    return print_json([fields]) if as_json else print_fields(fields)


@app.command()
def retry(letter_ids: Ids = None, config: Config = None, as_json: Json = False) -> None:
    """Read these dead letters, or all, with today's adapters, and apply those that work. Exits with 1 if any stays."""
    import asyncio

    from jobrelay.cli.output import add_stage, progress_bar
    from jobrelay.cli.replaying import open_replayer
    from jobrelay.cli.setup import settings_for_command
    from jobrelay.ledger import dead_letters
    from jobrelay.operations.replay import Selection
    from jobrelay.operations.triage import retry_letters

    async def run() -> "EventsOutcome":
        async with open_replayer(settings_for_command(config), Selection()) as (ledger, replayer):
            chosen = letter_ids or await dead_letters.ids(ledger.database)
            with progress_bar() as progress:
                advance = add_stage(progress, "Dead letters", len(chosen))
                return await retry_letters(replayer, chosen, by_command("dead_letter.retry"), advance)

    outcome = asyncio.run(run())
    report(outcome, "dead letter", f"{len(outcome.cleared)} applied, {len(outcome.kept)} still dead.", as_json)


@app.command()
def discard(letter_ids: Ids = None, everything: All = False, config: Config = None, as_json: Json = False) -> None:
    """Give dead letters up for good. No replay brings them back."""
    from jobrelay.cli.setup import with_database
    from jobrelay.ledger import dead_letters
    from jobrelay.operations.triage import discard_letters

    async def run(database: "Database") -> "EventsOutcome":
        chosen = letter_ids or await dead_letters.ids(database)
        return await discard_letters(database, chosen, by_command("dead_letter.discard"))

    require_choice(letter_ids, everything)
    outcome = with_database(config, run)
    report(outcome, "dead letter", f"{len(outcome.cleared)} discarded.", as_json)
