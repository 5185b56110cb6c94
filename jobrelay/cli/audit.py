"""`jobrelay audit`."""

from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import typer

from jobrelay.cli.options import Config, Json, parse_time

if TYPE_CHECKING:
    from jobrelay.operations.audit import Breach, Summary
    from jobrelay.settings import Settings


def audit(
    deep: Annotated[bool, typer.Option("--deep", help="Read every file, and compare its size and SHA-256.")] = False,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="Only jobs made since a time, or an age such as 12h.")
    ] = None,
    config: Config = None,
    as_json: Json = False,
) -> None:
    """Compare ledger, topics and store, and list each broken promise. It changes nothing. Exits with 1 if one broke."""
    import asyncio

    from msgspec.structs import asdict

    from jobrelay.cli.output import plain, print_fields, print_json, tell
    from jobrelay.cli.setup import settings_for_command

    summary = asyncio.run(_run(settings_for_command(config), parse_time("--since", since), deep, as_json))
    if as_json:
        print_json([{"summary": summary}])
    else:
        fields = asdict(summary) | {"topics_whole_since": summary.topics_whole_since or "their start"}
        fields["topics_lost"] = (
            ", ".join(f"{name} at {plain(at)}" for name, at in summary.topics_lost.items()) or "none"
        )
        print_fields({name.replace("_", " "): value for name, value in fields.items()})
    tell("Promises are broken." if summary.breaches else "No promise is broken.")
    raise typer.Exit(1 if summary.breaches else 0)


async def _run(settings: "Settings", since: datetime | None, deep: bool, as_json: bool) -> "Summary":
    from functools import partial

    from jobrelay.cli.output import add_stage, plain, print_json, progress_bar
    from jobrelay.operations.audit import Audit
    from jobrelay.operations.setup import open_database
    from jobrelay.storage.open import open_store

    def report(breach: "Breach") -> None:
        if as_json:
            print_json([breach])
        else:
            print(f"{breach.promise}  {plain(breach.job_id or '-'):30}  {plain(breach.detail)}")

    store = open_store(settings.storage)
    try:
        async with open_database(settings) as database:
            with progress_bar() as progress:
                return await Audit(settings, database, store, report, deep=deep).run(
                    since, partial(add_stage, progress)
                )
    finally:
        await store.close()
