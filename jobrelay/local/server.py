"""What every local server does: start, wait until it serves, stop."""

import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from jobrelay.local.child import Child
from jobrelay.local.ports import remembered_ports
from jobrelay.schemas.errors import JobrelayError

START_SECONDS_MAX = 120

Report = Callable[[str], None]


def report_nothing(line: str) -> None:
    pass


class LocalServer(ABC):
    name: str
    port_names: tuple[str, ...] = ("client",)
    stop_signal = signal.SIGTERM

    def __init__(self, data_dir: Path, report: Report = report_nothing) -> None:
        self.data_dir = data_dir.absolute()
        self._report = report
        self._child = Child(self.name, self.data_dir, self.stop_signal)
        self._ports: dict[str, int] = {}

    @property
    def pid(self) -> int | None:
        return self._child.pid

    @property
    def running(self) -> bool:
        return self.pid is not None

    @property
    def port(self) -> int:
        if not self._ports:
            raise JobrelayError(f"{self.name} has no port until it has been started.")
        return self._ports["client"]

    def start(self) -> None:
        """Return once the server serves. A failed or interrupted start leaves nothing running."""
        with self.starting():
            pass

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Like `start`, and run the block while the server boots."""
        try:
            if not self.running:
                self._launch()
            yield
            self._wait_until_serving()
        except BaseException:
            self.kill()
            raise

    def stop(self) -> None:
        self._child.stop()

    def kill(self) -> None:
        self._child.kill()

    @abstractmethod
    def _spawn(self) -> None:
        """Find the programs, set up the data on first use, and spawn the server."""

    @abstractmethod
    def _serves(self) -> bool: ...

    def _launch(self) -> None:
        try:
            self.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            if self._child.end_orphan():
                self._report(f"Stopped the {self.name} that an earlier run left behind")
            self._ports = remembered_ports(self.data_dir / "ports.json", self.port_names)
            self._spawn()
        except OSError as error:
            raise JobrelayError(f"{self.name} cannot start in {self.data_dir}: {error}") from error

    def _wait_until_serving(self) -> None:
        deadline = time.monotonic() + START_SECONDS_MAX
        while not self._serves():
            if not self.running:
                raise self._child.failure("stopped while starting")
            if time.monotonic() > deadline:
                raise self._child.failure(f"did not serve within {START_SECONDS_MAX} seconds")
            time.sleep(0.05)
