"""`jobrelay providers`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from jobrelay.cli.options import Config, Json, Port

if TYPE_CHECKING:
    from jobrelay.schemas.views import ProviderAccount

app = typer.Typer(help="See, pause, resume and try provider accounts. For operators.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(metavar="PROVIDER", help="The account's name in the settings.")]


@app.command("list")
def list_providers(as_json: Json = False) -> None:
    """List accounts, and why any of them sends no creates."""
    from jobrelay.cli.remote import connect
    from jobrelay.client import calls

    _print(connect().send(calls.providers()).items, as_json)


@app.command()
def pause(name: Name, as_json: Json = False) -> None:
    """Stop an account's creates. Its jobs are kept, and those in flight go on."""
    _steer(name, "pause", as_json)


@app.command()
def resume(name: Name, as_json: Json = False) -> None:
    """Send creates again. An account that its provider refused is probed at once."""
    _steer(name, "resume", as_json)


@app.command("try")
def try_provider(
    name: Name,
    model: Annotated[str, typer.Option(help="The model, as a job names it.")],
    job_input: Annotated[str, typer.Option("--input", help='A JSON object. {"$file": "PATH"} in it is a file.')],
    config: Config = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The recording. Default: PROVIDER-TIME.json.")
    ] = None,
    webhooks: Annotated[bool, typer.Option("--webhooks", help="Take webhooks too, through public_url.")] = False,
    port: Port = None,
    cancel: Annotated[bool, typer.Option("--cancel", help="Cancel the job as soon as it is made.")] = False,
    headers: Annotated[bool, typer.Option("--headers", help="Print headers too.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before paying.")] = False,
) -> None:
    """Pay for one real job, show how each reply is read, and record it. Needs no servers."""
    from jobrelay.cli.trying import run_try

    options = {"webhooks": webhooks, "cancel": cancel, "yes": yes, "headers": headers}
    if not run_try(name, model, job_input, config=config, out=out, port=port, **options):
        raise typer.Exit(1)


@app.command()
def replay(
    recording: Annotated[Path, typer.Argument(help="A file that `providers try` wrote.")],
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Take the account from these settings, not from the recording.")
    ] = None,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Print each step, as it is read now.")] = False,
) -> None:
    """Read a recording again, with no network. Exits with 1 if a request or a reading has changed."""
    from jobrelay.cli.trying import run_replay

    if not run_replay(recording, config, verbose=verbose):
        raise typer.Exit(1)


def _steer(name: str, verb: str, as_json: bool) -> None:
    from jobrelay.cli.remote import connect
    from jobrelay.client import calls

    _print([connect().send(calls.steer_provider(name, verb))], as_json)


def _print(accounts: "list[ProviderAccount]", as_json: bool) -> None:
    from jobrelay.cli.output import print_json, print_table

    if as_json:
        return print_json(accounts)
    rows = [
        (it.provider, it.status, it.jobs_unsent, it.jobs_in_flight, it.jobs_in_review, it.next_try_at, it.reason)
        for it in accounts
    ]
    columns = ("provider", "status", "unsent", "in flight", "in review", "next try", "reason")
    return print_table(columns, rows, empty="No provider is set up.")
