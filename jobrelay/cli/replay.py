"""`jobrelay replay` and `jobrelay recover`."""

from pathlib import Path
from typing import Annotated

import typer

from jobrelay.cli.options import Config, Json, Provider, parse_time

_TIME = "A time such as 2030-01-31T12:00Z, or an age such as 90m, 12h or 7d."


def replay(
    since: Annotated[str | None, typer.Option(metavar="TIME", help=_TIME)] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="A time or an age, as for --since.")] = None,
    partition: Annotated[int | None, typer.Option(min=0, help="Only this partition.")] = None,
    from_offset: Annotated[int, typer.Option(min=0, max=2**61, help="The first one to read.")] = 0,
    to_offset: Annotated[int | None, typer.Option(min=0, max=2**61, help="The last one to read.")] = None,
    provider: Provider = None,
    tenant: Annotated[str | None, typer.Option(help="Only this tenant's.")] = None,
    job: Annotated[str | None, typer.Option(metavar="JOB_ID", help="Only this job's.")] = None,
    apply: Annotated[bool, typer.Option("--apply", help="Advance open jobs, and open reviews for ended ones.")] = False,
    correct: Annotated[
        bool, typer.Option("--correct", help="List a correction for each misread end. With --apply, make them.")
    ] = False,
    to_topic: Annotated[str | None, typer.Option(help="Send past completions to this topic instead.")] = None,
    republish: Annotated[
        bool, typer.Option("--republish", help="Publish the completions that Kafka has lost again, from the ledger.")
    ] = False,
    export: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the events as JSON Lines instead.")] = None,
    import_from: Annotated[
        Path | None, typer.Option("--import", metavar="FILE", help="Read an export, not Kafka.")
    ] = None,
    config: Config = None,
    as_json: Json = False,
) -> None:
    """Report how today's adapters read the event log differently from the ledger. Safe to interrupt and rerun."""
    import asyncio

    from jobrelay.cli import replaying
    from jobrelay.cli.setup import settings_for_command
    from jobrelay.kafka.reader import Bounds
    from jobrelay.operations.replay import Selection

    bounds = Bounds(
        since=parse_time("--since", since),
        until=parse_time("--until", until),
        partition=partition,
        from_offset=from_offset,
        to_offset=to_offset,
    )
    if sum(map(bool, (apply or correct, to_topic, republish, export))) > 1:
        raise typer.BadParameter("Choose one of --to-topic, --republish and --export, with no --apply or --correct.")
    if import_from and (to_topic or republish or export or bounds != Bounds()):
        raise typer.BadParameter(
            "--import reads a whole file. It goes with --apply, --correct, --provider, --tenant and --job."
        )
    if republish and (bounds.since is None or bounds != Bounds(since=bounds.since, until=bounds.until)):
        raise typer.BadParameter("--republish needs --since, and takes no partition or offsets.")
    settings, selection = settings_for_command(config), Selection(provider=provider, tenant=tenant, job_id=job)
    if to_topic:
        asyncio.run(replaying.send_to_topic(settings, bounds, selection, to_topic))
    elif republish and bounds.since:
        asyncio.run(replaying.republish(settings, bounds.since, bounds.until, selection))
    elif export:
        asyncio.run(replaying.export(settings, bounds, selection, export))
    else:
        source = import_from or bounds
        asyncio.run(replaying.replay(settings, source, selection, "apply" if apply else "report", correct, as_json))


def recover(
    force: Annotated[bool, typer.Option("--force", help="Run although the ledger seems to fit the topics.")] = False,
    config: Config = None,
    as_json: Json = False,
) -> None:
    """Bring the ledger and the topics back in step after either has lost something. Safe to interrupt and rerun."""
    import asyncio

    from jobrelay.cli import replaying
    from jobrelay.cli.setup import settings_for_command

    asyncio.run(replaying.run_recovery(settings_for_command(config), force, as_json))
