"""Steers the compiled load generator and provider in `driver/`."""

import base64
import os
import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, BinaryIO

import orjson

from bench import programs
from bench.checks import Failed
from bench.processes import running
from jobrelay.local.ports import LOOPBACK, free_port, is_listening

MODEL = "acme/painter"


@dataclass(frozen=True)
class Target:
    apis: list[str]
    receivers: list[str]
    submit_path: str = ""
    api_key: str = ""
    fields: str = f'"provider":"replicate","model":"{MODEL}"'
    is_facade: bool = False


@dataclass(frozen=True)
class Outcome:
    count: int
    seconds: float
    retries: int
    latency_ms: list[float]


@dataclass(frozen=True)
class Bill:
    key: str
    id: str
    sha256: str


@dataclass
class Driver:
    address: str
    api_key: str
    webhook_secret: str
    pid: int
    completions: BinaryIO
    jobs_run: int = 0

    @property
    def base_url(self) -> str:
        return f"http://{self.address}/v1"

    def aim(self, target: Target) -> None:
        self._ask("aim", asdict(target))

    def jobs(self, seconds: float, *, in_flight: int = 0, rate: float = 0, file_bytes: int = 0) -> Outcome:
        """Starts jobs for `seconds`, and returns when all have completed and all webhooks are answered."""
        outcome = self._run("jobs", seconds=seconds, in_flight=in_flight, rate=rate, file_bytes=file_bytes)
        self.jobs_run += outcome.count
        return outcome

    def settle(self) -> None:
        """Waits until every webhook is answered, those of jobs that others submitted included."""
        self.jobs(0)

    def webhooks(self, seconds: float, in_flight: int, urls: list[str]) -> Outcome:
        return self._run("webhooks", seconds=seconds, in_flight=in_flight, webhooks=urls)

    def bills(self) -> list[Bill]:
        return [Bill(**bill) for bill in self._ask("bills", {})]

    def _run(self, action: str, **plan: object) -> Outcome:
        outcome = Outcome(**self._ask(action, plan))
        if outcome.retries:
            print(f"Note: {outcome.retries} requests failed and were sent again.")
        return outcome

    def _ask(self, action: str, request: object) -> Any:
        with closing(HTTPConnection(self.address)) as connection:
            connection.request("POST", f"/control/{action}", orjson.dumps(request))
            reply = connection.getresponse()
            if reply.status != 200:
                raise Failed(reply.read().decode().strip())
            return orjson.loads(reply.read())


@contextmanager
def open_driver(folder: Path) -> Iterator[Driver]:
    program, port, (reading, writing) = programs.driver(), free_port(), os.pipe()
    address, api_key = f"{LOOPBACK}:{port}", f"r8_{secrets.token_hex(16)}"
    secret = f"whsec_{base64.b64encode(secrets.token_bytes(24)).decode()}"
    command = [program, "-address", address, "-api-key", api_key, "-secret", secret]
    with open(writing, "wb", 0) as completions, running("The driver", command, folder, stdin=reading) as driver:
        os.close(reading)
        driver.wait_for(lambda: is_listening(port), "listen")
        yield Driver(address, api_key, secret, driver.pid, completions)
