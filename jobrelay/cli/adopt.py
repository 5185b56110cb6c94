"""`jobrelay webhook-url` and `jobrelay adopt`, for jobs that others create."""

from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, get_args

import typer

from jobrelay.cli.options import Config, Json, Provider, parse_time
from jobrelay.schemas.actions import by_command
from jobrelay.schemas.errors import JobrelayError

if TYPE_CHECKING:
    from jobrelay.settings import Settings


def webhook_url(
    provider: Annotated[str, typer.Option(help="The account at which the jobs are created.")],
    tenant: Annotated[str | None, typer.Option(help="Whose jobs they become. Default: your key's tenant.")] = None,
    user: Annotated[str | None, typer.Option(help="The application's own customer.")] = None,
    model: Annotated[str | None, typer.Option(help="For fal and Runpod, whose webhooks name none.")] = None,
) -> None:
    """Print a webhook URL whose jobs are adopted for one tenant and user."""
    from jobrelay.cli.output import tell
    from jobrelay.cli.remote import connect
    from jobrelay.client import calls

    made = connect().send(calls.webhook_url(provider, tenant=tenant, user=user, model=model))
    if not made.adopts:
        tell(f"Its webhooks stay unmatched until providers.{provider}.adopt_into is set.")
    print(made.url)


def adopt(
    since: Annotated[str, typer.Option(metavar="TIME", help="A time such as 2030-01-31T12:00Z, or an age such as 2h.")],
    provider: Provider = None,
    takes_all: Annotated[bool, typer.Option("--all", help="Also take jobs that were not meant for our URL.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count.")] = False,
    config: Config = None,
    as_json: Json = False,
) -> None:
    """Adopt the jobs in providers' lists whose output is still there. Safe to interrupt and rerun."""
    import asyncio

    from jobrelay.cli.output import print_json, print_table, tell
    from jobrelay.cli.setup import settings_for_command

    start = parse_time("--since", since)
    if start >= datetime.now(UTC):
        raise JobrelayError("--since must be in the past.")
    rows = asyncio.run(_search(settings_for_command(config), provider, start, takes_all=takes_all, dry_run=dry_run))
    if as_json:
        print_json(rows)
    else:
        print_table(list(rows[0]), [list(row.values()) for row in rows])
    if any(row["elsewhere"] for row in rows):
        tell("Some were meant for another webhook URL, or for none. --all takes those too.")
    if any(row["found"] for row in rows):
        tell("Nothing was adopted." if dry_run else "Those found are in the log, and a running processor adopts them.")
    if any(row["unreadable"] for row in rows):
        raise JobrelayError("Some jobs could not be read. Run the command again.")


async def _search(
    settings: "Settings", provider: str | None, since: datetime, *, takes_all: bool, dry_run: bool
) -> list[dict[str, object]]:
    from contextlib import AsyncExitStack

    from jobrelay.cli.opening import open_ledger
    from jobrelay.cli.output import add_stage, progress_bar, tell
    from jobrelay.ledger import actions
    from jobrelay.operations.reconcile import OVERLAP, Reconciler, Verdict, why_not_listed
    from jobrelay.streams.intake import Intake
    from jobrelay.workers.account import Account

    names = [provider] if provider else [name for name, it in settings.providers.items() if it.adopt_into]
    if not names:
        raise JobrelayError("No account adopts jobs. Set adopt_into on one.")
    rows: list[dict[str, object]] = []
    async with open_ledger(settings, provider or None) as (ledger, store, adapters), AsyncExitStack() as cleanup:
        intake = Intake(settings, store, adapters)
        cleanup.push_async_callback(intake.close)
        for name in names:
            account = Account(adapters[name], ledger)
            is_all = takes_all or settings.providers[name].adopt_listed == "all"
            reconciler = Reconciler(ledger, account, None if dry_run else intake, takes_all=is_all, takes_expired=False)
            why = why_not_listed(account, takes_all=is_all)
            if why or not await reconciler.lists():
                tell(f"{name} is left out. {why or 'It has no list, or needs adopt_model to name one.'}")
                continue
            if not dry_run:
                action = by_command("provider.adopt", settings.providers[name].adopt_into, name, since=since)
                await actions.record_start(ledger.database, action)
            with progress_bar() as progress:
                advance = add_stage(progress, f"Listing {name}", None)
                counts = await reconciler.search(since, datetime.now(UTC) + OVERLAP, advance)
            rows.append({"provider": name, **{verdict: counts[verdict] for verdict in get_args(Verdict)}})
    if not rows:
        raise JobrelayError("No list could be searched.")
    return rows
