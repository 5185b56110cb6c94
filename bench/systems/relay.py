"""jobrelay, through its own commands. Every setting is at its default but the account's rate limits."""

import secrets
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import psycopg

from bench.checks import Failed
from bench.load import Target
from bench.options import Layout
from bench.processes import Program, environment, running
from bench.systems.base import Serving, Setting, System
from jobrelay.local.ports import LOOPBACK, free_port

COMMAND = (sys.executable, "-m", "jobrelay")
CALLS_PER_SECOND = 100_000


class Relay:
    """A migrated installation with an operator's key, and no process yet."""

    def __init__(self, setting: Setting, program: Sequence[str] = COMMAND) -> None:
        self.program = program
        self.setting, self.secret_key, self._port = setting, secrets.token_hex(16), free_port()
        self.events_topic = f"{setting.space.name}.provider-events"
        self.url = f"http://{LOOPBACK}:{self._port}"
        driver = setting.driver
        account = {
            "kind": "replicate",
            "api_key": driver.api_key,
            "webhook_secret": driver.webhook_secret,
            "base_url": driver.base_url,
            "asset_hosts": LOOPBACK,
            "creates_per_second": CALLS_PER_SECOND,
            "reads_per_second": CALLS_PER_SECOND,
        }
        values = {
            "public_url": self.url,
            "secret_key": self.secret_key,
            "database__url": setting.space.database_url,
            "kafka__bootstrap_servers": setting.rig.topics.bootstrap_servers,
            "kafka__topic_prefix": setting.space.name,
            **{f"storage__{name}": value for name, value in setting.store.settings.items()},
            **{f"providers__replicate__{name}": value for name, value in account.items()},
        }
        self.variables = {f"JOBRELAY_{name.upper()}": str(value) for name, value in values.items()}
        self.variables["TMPDIR"] = str(setting.space.folder)  # A killed process leaves its temporary files.
        self.command("migrate")
        self.api_key = self.command("keys", "create", "--tenant", "default", "--operator").strip()
        self.variables["JOBRELAY_API_KEY"] = self.api_key

    def command(self, *arguments: str, status: int = 0) -> str:
        folder, variables = self.setting.space.folder, environment(self.variables)
        done = subprocess.run([*self.program, *arguments], cwd=folder, env=variables, capture_output=True, text=True)
        if done.returncode != status:
            raise Failed(f"`jobrelay {' '.join(arguments)}` exited with {done.returncode}:\n{done.stderr[-3000:]}")
        return done.stdout

    def start(self, name: str, *arguments: str | int, **options: Any) -> AbstractContextManager[Program]:
        return running(name, [*self.program, *arguments], self.setting.space.folder, self.variables, **options)

    def sql(self, query: str, *values: object) -> list[tuple[Any, ...]]:
        with psycopg.connect(self.setting.space.database_url, autocommit=True) as connection:
            cursor = connection.execute(query, values or None)
            return cursor.fetchall() if cursor.description else []

    @contextmanager
    def serving(self, layout: Layout | None = None) -> Iterator[Serving]:
        """The driver stands in for a load balancer, so any processes may have the API or the receiver.

        A row's own `layout` has one worker in each place.
        """
        options = self.setting.rig.options
        layout, workers = (layout, 1) if layout else (options.layout, options.workers)
        ports = [self._port, *(free_port() for _ in layout[1:])]
        with ExitStack() as stack:
            nodes = []
            for number, (roles, port) in enumerate(zip(layout, ports, strict=True), 1):
                name = f"jobrelay {number} ({','.join(roles[:3])}{',...' if roles[3:] else ''})"
                serve = ("serve", "--port", port, "--roles", ",".join(roles), "--workers", workers)
                nodes.append(stack.enter_context(self.start(name, *serve)))
            for node in nodes:
                node.wait_for(lambda log=node.log: b"Listening on" in log.read_bytes(), "listen")
            apis, receivers = (
                [f"{LOOPBACK}:{port}" for roles, port in zip(layout, ports, strict=True) if role in roles]
                for role in ("api", "receiver")
            )
            if apis:
                self.variables["JOBRELAY_URL"] = f"http://{apis[0]}"
            try:
                yield Serving(Target(apis, receivers, "/v1/jobs", self.api_key), {it.name: it.pid for it in nodes})
            except Failed as error:
                raise Failed("\n".join(map(str, [error, *(it.failure("was serving") for it in nodes)]))) from None


JOBRELAY = System("jobrelay", 2000, lambda setting: Relay(setting).serving())
