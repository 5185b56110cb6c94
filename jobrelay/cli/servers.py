"""`jobrelay serve` and `jobrelay dev`."""

from pathlib import Path
from typing import Annotated

import typer

from jobrelay.cli.options import Config, Port
from jobrelay.cli.roles import ROLES, parse_roles


def serve(
    config: Config = None,
    port: Port = None,
    roles: Annotated[str | None, typer.Option(help=f"Some of: {', '.join(ROLES)}. Default: all.")] = None,
) -> None:
    """Run roles against your own Kafka, PostgreSQL and store. Start as many processes as you need."""

    from jobrelay.cli.output import tell
    from jobrelay.cli.process import bind, run_roles, run_to_end
    from jobrelay.cli.setup import settings_for_command

    chosen = parse_roles(roles)
    settings, listener = bind(settings_for_command(config), port)
    ready = f"Listening on {settings.local_url} as {', '.join(chosen)}."
    run_to_end(run_roles(settings, chosen, listener, lambda: tell(ready)))


def dev(
    config: Config = None,
    directory: Annotated[Path, typer.Option("--dir", help="Where the data lasts.")] = Path(".jobrelay"),
    port: Port = None,
) -> None:
    """Run everything on this machine: Kafka, PostgreSQL, a directory store and every role."""
    from jobrelay.cli.dev import run_dev

    run_dev(config, directory, port)
