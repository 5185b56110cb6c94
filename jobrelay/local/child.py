"""Runs a server as a child process. Its id is recorded on disk, so the next run can stop it if this one is killed."""

import json
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from jobrelay.local.files import write_private
from jobrelay.schemas.errors import JobrelayError

STOP_SECONDS_MAX = 20
LOG_TAIL_LINES = 20

# Servers get none of our secrets, and none of the PG* or JAVA_* variables meant for other installations.
INHERITED_VARIABLES = ("PATH", "HOME", "LANG", "LC_ALL", "LC_CTYPE", "TMPDIR", "LD_LIBRARY_PATH")

Command = Sequence[str | Path]


class Child:
    def __init__(self, name: str, directory: Path, stop_signal: signal.Signals) -> None:
        self._name = name
        self._directory = directory
        self._stop_signal = stop_signal
        self._log = directory / "server.log"
        self._record = directory / "process.json"
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process and self._process.poll() is None else None

    def spawn(self, command: Command, env: Mapping[str, str] | None = None, **options: Any) -> None:
        """Start a program in its own session, out of reach of the terminal's Ctrl-C."""
        if self._log.exists():
            self._log.replace(self._log.with_suffix(".previous.log"))
        inherited = {name: os.environ[name] for name in INHERITED_VARIABLES if name in os.environ}
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                command,
                env={**inherited, **(env or {})},
                stdout=log,
                stderr=log,
                start_new_session=True,
                **{"cwd": self._directory, "stdin": subprocess.DEVNULL, **options},
            )
        record = {
            "pid": self._process.pid,
            "started": psutil.Process(self._process.pid).create_time(),
            "parent": os.getpid(),
            "directory": self._directory.stat().st_ino,
        }
        write_private(self._record, json.dumps(record))

    def run(self, command: Command, env: Mapping[str, str] | None = None, **options: Any) -> None:
        """Run a setup program to its end."""
        self.spawn(command, env, **options)
        if self._process and self._process.wait() != 0:
            raise self.failure("could not be set up")

    def failure(self, what: str) -> JobrelayError:
        tail = "\n".join(self._log.read_text(errors="replace").splitlines()[-LOG_TAIL_LINES:])
        return JobrelayError(f"{self._name} {what}. The end of {self._log}:\n{tail}")

    def stop(self) -> None:
        self._end(self._stop_signal)

    def kill(self) -> None:
        self._end(signal.SIGKILL)

    def end_orphan(self) -> bool:
        """Stop what a killed parent left running here, and say whether there was anything."""
        if not self._record.exists():
            return False
        record = json.loads(self._record.read_text())
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(record["pid"])
            # Start times count from the time of boot, which the kernel rounds to a second.
            same_process = abs(process.create_time() - record["started"]) <= 1
            # In a copy of the directory, the record names the original's server.
            same_directory = record["directory"] == self._directory.stat().st_ino
            if same_process and same_directory and is_alive(process):
                if process.ppid() == record["parent"]:
                    raise JobrelayError(f"{self._directory} is in use by process {record['parent']}.")
                _end_family(process, self._stop_signal)
                return True
        return False

    def _end(self, first_signal: signal.Signals) -> None:
        if self._process is None:
            return
        if self._process.poll() is None:
            _end_family(psutil.Process(self._process.pid), first_signal)
            self._process.wait()
        self._process = None
        self._record.unlink(missing_ok=True)


def is_alive(process: psutil.Process) -> bool:
    try:
        # A process shows as a zombie while its other threads still hold its ports and locks.
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.NoSuchProcess:
        return False


def _end_family(leader: psutil.Process, first_signal: signal.Signals) -> None:
    """Signal a process, then kill what is left of it and its children, even if the wait is interrupted."""
    # PostgreSQL's children each have a session of their own, so no process group holds them all.
    family = [leader, *leader.children(recursive=True)]
    try:
        with suppress(psutil.NoSuchProcess):
            leader.send_signal(first_signal)
            leader.resume()  # A paused process would never act on the signal.
        _wait_until_gone([leader])
    finally:
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        _wait_until_gone(family)


def _wait_until_gone(processes: Sequence[psutil.Process]) -> None:
    deadline = time.monotonic() + STOP_SECONDS_MAX
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)
