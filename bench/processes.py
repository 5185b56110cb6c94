"""Child processes, and what they spend."""

import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from bench.checks import Failed
from bench.programs import BENCH
from jobrelay.local.child import INHERITED_VARIABLES

WAIT_SECONDS = 120
MEGABYTE = 1_000_000

Command = Sequence[str | Path | int]


class Program:
    def __init__(self, name: str, process: psutil.Popen, log: Path) -> None:
        self.name, self.process, self.log = name, process, log
        self.pid: int = process.pid
        self.started_at = time.monotonic()
        self._resident: list[int] = []

    @property
    def running(self) -> bool:
        return self.process.poll() is None

    def failure(self, what: str) -> Failed:
        return Failed(f"{self.name} {what}. The end of its output:\n{self.log.read_text(errors='replace')[-3000:]}")

    def wait_for(self, condition: Callable[[], object], what: str, seconds: float = WAIT_SECONDS) -> None:
        deadline = time.monotonic() + seconds
        while True:
            was_running = self.running
            if condition():
                return
            if not was_running or time.monotonic() > deadline:
                raise self.failure(f"did not {what}")
            with suppress(psutil.Error):
                self._resident.append(self.process.memory_info().rss)
            time.sleep(0.025)

    def finish(self, seconds: float = WAIT_SECONDS) -> None:
        self.wait_for(lambda: not self.running, "finish", seconds)
        if self.process.returncode != 0:
            raise self.failure(f"exited with {self.process.returncode}")

    def peak_megabytes(self) -> dict[str, float]:
        """Resident memory while we waited on it. Where memory is flat, the two are alike."""
        spans = {"the first half": self._resident[: len(self._resident) // 2], "the whole run": self._resident}
        return {span: max(samples, default=0) / MEGABYTE for span, samples in spans.items()}


@contextmanager
def running(
    name: str, command: Command, folder: Path, variables: Mapping[str, str] | None = None, **options: Any
) -> Iterator[Program]:
    """Kills the program and its children at the end: nothing that the benchmark stores outlives it."""
    with tempfile.NamedTemporaryFile(dir=folder, suffix=".log") as log:
        process = psutil.Popen(
            list(map(str, command)),
            **{"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, **options},
            env=environment(variables),
            cwd=folder,
        )
        try:
            yield Program(name, process, Path(log.name))
        finally:
            if process.poll() is None:
                for member in (process, *process.children(recursive=True)):
                    with suppress(psutil.NoSuchProcess):
                        member.kill()
                process.wait()


def environment(variables: Mapping[str, str] | None = None) -> dict[str, str]:
    """Without the user's own settings and proxies, which would change what is measured."""
    inherited = {name: value for name, value in os.environ.items() if name in INHERITED_VARIABLES}
    return {**inherited, "PYTHONPATH": str(BENCH.parent), **(variables or {})}


def cpu_seconds(pid: int) -> float:
    """With its children, living or ended, unless it is this process: its children are the others."""
    if pid == os.getpid():
        return time.process_time()
    parent = psutil.Process(pid)
    total = sum(parent.cpu_times()[:4])
    for child in parent.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += sum(child.cpu_times()[:2])
    return total


class CpuMeter:
    def __init__(self, pids: Mapping[str, int]) -> None:
        self._pids = pids
        self._before = self._read()

    def spent(self, per: float) -> dict[str, float]:
        """Each process's CPU seconds so far, divided by `per`."""
        return {name: (now - self._before[name]) / per for name, now in self._read().items()}

    def _read(self) -> dict[str, float]:
        return {name: cpu_seconds(pid) for name, pid in self._pids.items()}
