"""The `jobrelay` command. Commands import what they need as they run, so that `--help` stays fast."""

import sys
from typing import Annotated

import typer

from jobrelay.cli import (
    actions,
    admin,
    adopt,
    audit,
    compare,
    conformance,
    dead_letters,
    demo,
    doctor,
    erase,
    jobs,
    providers,
    replay,
    review,
    servers,
    sim,
    tail,
    unmatched,
    usage,
)
from jobrelay.schemas.errors import JobrelayError

app = typer.Typer(
    help="Pay for a job once, keep its files, and announce its end once.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    demo.demo,
    servers.dev,
    servers.serve,
    admin.migrate,
    doctor.doctor,
    tail.tail,
    replay.replay,
    replay.recover,
    adopt.webhook_url,
    adopt.adopt,
    audit.audit,
    actions.actions,
    usage.usage,
    usage.export,
    compare.compare,
    conformance.conformance,
    erase.erase,
    sim.sim,
):
    app.command()(command)
app.add_typer(jobs.app, name="jobs")
app.add_typer(review.app, name="review")
app.add_typer(providers.app, name="providers")
app.add_typer(dead_letters.app, name="dead-letters")
app.add_typer(unmatched.app, name="unmatched")
app.add_typer(admin.keys, name="keys")


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"jobrelay {version('jobrelay')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    try:
        app(prog_name="jobrelay")
    except JobrelayError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
