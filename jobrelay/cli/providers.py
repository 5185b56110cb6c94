"""`jobrelay providers`."""

from typing import TYPE_CHECKING, Annotated

import typer

from jobrelay.cli.options import Json

if TYPE_CHECKING:
    from jobrelay.schemas.views import ProviderAccount

app = typer.Typer(help="See, pause and resume provider accounts. For operators.", no_args_is_help=True)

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


def _steer(name: str, verb: str, as_json: bool) -> None:
    from jobrelay.cli.remote import connect
    from jobrelay.client import calls

    _print([connect().send(calls.steer_provider(name, verb))], as_json)


def _print(accounts: "list[ProviderAccount]", as_json: bool) -> None:
    from jobrelay.cli.output import print_json, print_table

    if as_json:
        return print_json(accounts)
    rows = [(it.provider, it.status, it.jobs_unsent, it.jobs_in_flight, it.next_try_at, it.reason) for it in accounts]
    columns = ("provider", "status", "unsent", "in flight", "next try", "reason")
    return print_table(columns, rows, empty="No provider is set up.")
