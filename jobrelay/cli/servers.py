"""`jobrelay serve` and `jobrelay dev`."""

import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from jobrelay.cli.options import Config, Port
from jobrelay.server.roles import ROLES, parse_roles

if TYPE_CHECKING:
    from jobrelay.server.dev import Installation


def serve(
    config: Config = None,
    port: Port = None,
    roles: Annotated[str | None, typer.Option(help=f"Some of: {', '.join(ROLES)}. Default: all.")] = None,
    workers: Annotated[int, typer.Option(min=1, max=256, help="Processes that share the port and the roles.")] = 1,
) -> None:
    """Run roles against your own Kafka, PostgreSQL and store. Start as many processes as you need."""
    from jobrelay.cli.output import tell
    from jobrelay.server.process import bind, run_roles, run_to_end
    from jobrelay.server.reloading import Reload, SettingsWatch
    from jobrelay.server.supervisor import run_workers
    from jobrelay.telemetry.logs import start_logging

    chosen = parse_roles(roles)
    watch = SettingsWatch(config, os.environ, only_receives=set(chosen) == {"receiver"})
    watch.reload_on_sighup()
    settings, listener = bind(watch.current.settings, port)
    watch.current = Reload(settings)
    start_logging(settings)
    ready = f"Listening on {settings.local_url} as {', '.join(chosen)}"
    if workers == 1:
        run_to_end(run_roles(watch, chosen, listener, lambda: tell(f"{ready}.")))
    else:
        run_workers(watch, chosen, listener, workers, lambda: tell(f"{ready}, in {workers} workers."))


def dev(
    config: Config = None,
    directory: Annotated[Path, typer.Option("--dir", help="Where the data lasts.")] = Path(".jobrelay"),
    port: Port = None,
) -> None:
    """Run everything on this machine: Kafka, PostgreSQL, a directory store and every role."""
    from jobrelay.cli.output import tell
    from jobrelay.server.dev import run_dev

    run_dev(config, directory, port, tell, _announce)


def _announce(installation: "Installation") -> None:
    from jobrelay.cli.output import tell

    installation.write_env_file()
    settings = installation.settings
    how = (
        f"webhooks to {settings.public_url}, and polling"
        if settings.public_url
        else "polling, as public_url is not set"
    )
    if settings.providers:
        tell(f"Providers: {', '.join(settings.providers)} ({how}).")
    else:
        tell("No provider is set up. Set REPLICATE_API_TOKEN, or add one to jobrelay.toml, and start again.")
    tell(f"The console is at {settings.local_url}/console. Its key is in {installation.env_file.parent}/api_key.")
    tell(f"jobrelay is ready on {settings.local_url}. In another shell: . {shlex.quote(str(installation.env_file))}")
