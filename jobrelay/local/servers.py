"""Kafka and PostgreSQL together, with their data in one directory."""

import fcntl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self

from jobrelay.local.kafka import LocalKafka
from jobrelay.local.postgres import LocalPostgres
from jobrelay.local.server import Report, report_nothing
from jobrelay.schemas.errors import JobrelayError


class LocalServers:
    """A context manager: both servers run, and the directory is ours alone, until it ends."""

    def __init__(self, directory: Path, report: Report = report_nothing) -> None:
        self.directory = directory.absolute()
        self.kafka = LocalKafka(self.directory / "kafka", report)
        self.postgres = LocalPostgres(self.directory / "postgres", report)
        self._cleanup = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            cleanup.enter_context(_locked(self.directory))
            cleanup.callback(self.postgres.stop)
            cleanup.callback(self.kafka.stop)
            with self.kafka.starting():
                self.postgres.start()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()


@contextmanager
def _locked(directory: Path) -> Iterator[None]:
    """Lock the directory. Children do not inherit the lock, so it is released however this process ends."""
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (directory / "lock").open("w")
    except OSError as error:
        raise JobrelayError(f"Cannot keep data in {directory}: {error.strerror}.") from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise JobrelayError(
                f"{directory} is in use by another jobrelay. Stop that one, or choose another directory."
            ) from None
        yield
