"""A whole installation in one directory, for `jobrelay dev` and `jobrelay demo`."""

import asyncio
import hashlib
import os
import shlex
import signal
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from jobrelay.adapters.registry import open_adapters
from jobrelay.ledger import keys
from jobrelay.local.files import remembered_secret, write_private
from jobrelay.local.server import Report
from jobrelay.local.servers import LocalServers
from jobrelay.operations.setup import prepare_servers
from jobrelay.server.process import Process, bind, run_roles, run_to_end
from jobrelay.server.reloading import SettingsWatch
from jobrelay.server.roles import ROLES
from jobrelay.settings import Settings
from jobrelay.settings.loading import PREFIX, find_file, load_settings, read_tables
from jobrelay.telemetry.logs import start_logging

TENANT = "default"
# This variable lists what a run added to its `env` file, so that the next run can tell that from the user's own.
ADDED = "JOBRELAY_ADDED_BY_DEV"
LOCAL_ORIGINS = "http://localhost:*,http://127.0.0.1:*"
_NOT_YET_RUNNING = {
    "JOBRELAY_DATABASE__URL": "postgresql://",
    "JOBRELAY_KAFKA__BOOTSTRAP_SERVERS": "127.0.0.1",
}


@dataclass(frozen=True)
class Installation:
    watch: SettingsWatch
    listener: socket.socket
    api_key: str
    env_file: Path
    variables: dict[str, str]

    @property
    def settings(self) -> Settings:
        return self.watch.current.settings

    def write_env_file(self) -> None:
        lines = [f"export {name}={shlex.quote(value)}\n" for name, value in sorted(self.variables.items())]
        write_private(self.env_file, "".join(lines))


@contextmanager
def local_installation(
    config: Path | None, directory: Path, port: int | None, environ: Mapping[str, str], tell: Report
) -> Iterator[Installation]:
    directory = directory.absolute()
    variables = {
        name: value
        for name, value in environ.items()
        if (name.startswith(PREFIX) or name == "REPLICATE_API_TOKEN") and name.isidentifier() and value
    }
    users_own = set(variables)
    given = read_tables(config, variables)
    own = {} if "storage" in given else {"JOBRELAY_STORAGE__URL": (directory / "store").as_uri()}
    # Check the settings and bind the port first, so that a mistake is reported before any server starts.
    stand_ins = _NOT_YET_RUNNING | ({} if "secret_key" in given else {"JOBRELAY_SECRET_KEY": "x" * 32})
    draft = load_settings(config, variables | own | stand_ins)
    open_adapters(draft)
    if "cors_origins" not in draft.server.model_fields_set:
        own["JOBRELAY_SERVER__CORS_ORIGINS"] = LOCAL_ORIGINS
    bound, listener = bind(draft, port)

    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with listener, LocalServers(directory, tell) as servers:
        env_file = directory / "env"
        env_file.unlink(missing_ok=True)
        if "secret_key" not in given:
            own["JOBRELAY_SECRET_KEY"] = remembered_secret(directory / "secret_key")
        variables |= own | {
            "JOBRELAY_DATABASE__URL": servers.postgres.url,
            "JOBRELAY_KAFKA__BOOTSTRAP_SERVERS": servers.kafka.bootstrap_servers,
            "JOBRELAY_URL": bound.local_url,
        }
        if bound.api_url == bound.local_url:
            variables["JOBRELAY_SERVER__URL"] = bound.local_url
        if config:
            variables["JOBRELAY_CONFIG"] = str(config.absolute())
        watch = SettingsWatch(config, variables | {"JOBRELAY_SERVER__PORT": str(bound.server.port)})
        settings = watch.current.settings
        start_logging(settings)
        variables["JOBRELAY_API_KEY"] = asyncio.run(_prepare(settings, directory / "api_key"))
        variables[ADDED] = ",".join(_fingerprint(name, variables[name]) for name in sorted(set(variables) - users_own))
        try:
            yield Installation(watch, listener, variables["JOBRELAY_API_KEY"], env_file, variables)
        finally:
            env_file.unlink(missing_ok=True)
            tell("Stopping Kafka and PostgreSQL")


async def _prepare(settings: Settings, key_file: Path) -> str:
    """Set the servers up, and return an operator's key that stays the same from one start to the next."""
    await prepare_servers(settings)
    async with Process(settings, ["publisher"]) as process:
        await process.check_ledger()
        database = process.ledger.database
        if not key_file.exists() or not await keys.find_key(database, key_file.read_text()):
            write_private(key_file, (await keys.create_key(database, TENANT, "operator", "dev"))[1])
    return key_file.read_text()


def _fingerprint(name: str, value: str) -> str:
    return hashlib.sha256(os.fsencode(f"{name}={value}")).hexdigest()[:8]


def run_dev(
    config: Path | None, directory: Path, port: int | None, tell: Report, on_ready: Callable[[Installation], None]
) -> None:
    # A shell that sourced an earlier `env` file names that run's store, secret and port, which are not this run's.
    added = os.environ.get(ADDED, "").split(",")
    environ = {name: value for name, value in os.environ.items() if _fingerprint(name, value) not in added}
    environ.pop(ADDED, None)
    with local_installation(find_file(config, environ), directory, port, environ, tell) as installation:
        run_to_end(run_roles(installation.watch, ROLES, installation.listener, lambda: on_ready(installation)))
