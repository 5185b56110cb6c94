"""`jobrelay dead-letters`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from jobrelay.cli.options import Config, Json, Limit
from jobrelay.schemas.errors import JobrelayError

if TYPE_CHECKING:
    from jobrelay.ledger.database import Database
    from jobrelay.ledger.dead_letters import DeadLetter

app = typer.Typer(help="See and retry events that could not be applied.", no_args_is_help=True)


def _fields(letter: "DeadLetter") -> dict[str, Any]:
    return {"id": letter.id, "created_at": letter.created_at, "job_id": letter.job_id, "problem": letter.problem}


async def _require(database: "Database", letter_id: int) -> "DeadLetter":
    from jobrelay.ledger import dead_letters

    letter = await dead_letters.get(database, letter_id)
    if letter is None:
        raise JobrelayError(f"There is no dead letter {letter_id}.")
    return letter


@app.command("list")
def list_letters(limit: Limit = 50, config: Config = None, as_json: Json = False) -> None:
    """List dead letters, oldest first."""
    from jobrelay.cli.output import print_json, print_table
    from jobrelay.cli.setup import with_database
    from jobrelay.ledger import dead_letters

    async def first_ones(database: "Database") -> list[dict[str, Any]]:
        found = []
        async for letter in dead_letters.each(database):
            found.append(_fields(letter))
            if len(found) == limit:
                break
        return found

    letters = with_database(config, first_ones)
    if as_json:
        return print_json(letters)
    return print_table(
        ("id", "kept", "job", "problem"), (list(it.values()) for it in letters), empty="No dead letters."
    )


@app.command()
def show(
    letter_id: Annotated[int, typer.Argument(metavar="ID", help="From `dead-letters list`.")],
    config: Config = None,
    as_json: Json = False,
) -> None:
    """Show a dead letter with its record."""
    from jobrelay.cli.output import print_fields, print_json
    from jobrelay.cli.setup import with_database

    letter = with_database(config, lambda database: _require(database, letter_id))
    fields = _fields(letter) | {"record": letter.record.decode(errors="backslashreplace")}
    return print_json([fields]) if as_json else print_fields(fields)


@app.command()
def retry(
    letter_ids: Annotated[list[int] | None, typer.Argument(metavar="[ID]...", help="Default: all.")] = None,
    config: Config = None,
) -> None:
    """Read dead letters with today's adapters, and apply and remove those that work. Exits with 1 if any stays."""
    import asyncio

    if asyncio.run(_retry(letter_ids, config)):
        raise typer.Exit(1)


async def _retry(letter_ids: list[int] | None, config: Config) -> int:
    from jobrelay.cli.output import plain, tell
    from jobrelay.cli.replaying import open_replayer
    from jobrelay.cli.setup import settings_for_command
    from jobrelay.ledger import dead_letters
    from jobrelay.operations.replay import Selection

    applied = staying = 0
    async with open_replayer(settings_for_command(config), Selection()) as (ledger, replayer):
        named = (await _require(ledger.database, letter_id) for letter_id in letter_ids or ())
        async for letter in named if letter_ids else dead_letters.each(ledger.database):
            problems = [it.detail for it in await replayer.replay([letter.record], "apply") if it.kind == "unreadable"]
            if problems:
                staying += 1
                tell(f"{letter.id} stays: {plain(problems[0])}")
            else:
                applied += 1
                await dead_letters.remove(ledger.database, [letter.id])
    tell(f"{applied} applied, {staying} still dead.")
    return staying
