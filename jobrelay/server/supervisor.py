"""Runs `serve --workers`: several processes on one port, under a parent that replaces those that die or hang.

uvicorn's supervisor cannot do this job, because it runs only an HTTP server in each worker and answers health checks
from a thread, which would miss a stuck event loop; `multiprocessing` starts processes but does not watch them.
"""

import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from multiprocessing.connection import Pipe, wait

from prometheus_client.multiprocess import mark_process_dead

from jobrelay.schemas.errors import JobrelayError
from jobrelay.server.reloading import LOOK_SECONDS, Reload, SettingsWatch

log = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
METRICS_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
BEAT_SECONDS = 1
CHECK_SECONDS = 0.2
SILENT_SECONDS_MAX = 30.0
DEATHS_PER_WORKER_MAX = 3
DEATHS_WINDOW_SECONDS = 60


class _Worker:
    def __init__(self, reload: Reload, roles: Collection[str], listener: socket.socket, metrics: str) -> None:
        self.channel, theirs = Pipe()
        with theirs:
            descriptors = [theirs.fileno(), listener.fileno()]
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "jobrelay.server.child", *map(str, descriptors)],
                env=os.environ | {METRICS_VARIABLE: metrics},
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,  # Ctrl-C must reach only the parent, which then stops the workers.
            )
        with suppress(OSError):  # If the worker has died already, the next check finds that out.
            self.channel.send((reload, roles))
        self._has = reload
        self.is_ready = False
        self._silent_seconds = 0.0

    def listen(self, seconds_passed: float, reload: Reload) -> None:
        """Read the worker's heartbeats, and kill it if they have stopped.

        A probe of the shared port could not tell which worker hangs.
        """
        with suppress(OSError):
            if self.channel.poll() and os.read(self.channel.fileno(), 4096):
                self.is_ready, self._silent_seconds = True, 0
                # It goes in answer to a heartbeat, since a write to a frozen worker could block the parent.
                if reload is not self._has:
                    self._has = reload
                    self.channel.send(reload)
                return
        self._silent_seconds += seconds_passed
        if self.is_ready and self._silent_seconds > SILENT_SECONDS_MAX:
            log.error("Worker %d is stuck. Killing it.", self.process.pid)
            self.process.kill()
            self._silent_seconds = 0

    @property
    def outcome(self) -> str:
        code = self.process.returncode
        return f"Worker {self.process.pid} " + (f"was killed by signal {-code}" if code < 0 else f"exited with {code}")


class _Parent:
    def __init__(self, watch: SettingsWatch, start: Callable[[], _Worker], count: int, metrics: str) -> None:
        self._watch, self._start, self._count, self._metrics = watch, start, count, metrics
        self._workers: list[_Worker] = []
        self._deaths: list[float] = []
        self._signals = 0

    def run(self, listener: socket.socket, on_ready: Callable[[], None]) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, self._note_signal)
        try:
            self._keep_running(on_ready)
        finally:
            listener.close()  # Otherwise new connections would queue up with no worker to accept them.
            failures = self._stop_all()
        if failures:
            raise JobrelayError(f"{', '.join(failures)} while stopping.")

    def _note_signal(self, *_: object) -> None:
        self._signals += 1

    def _keep_running(self, on_ready: Callable[[], None]) -> None:
        has_announced, look_at = False, 0.0
        while not self._signals:
            if time.monotonic() >= look_at:
                self._watch.look()
                look_at = time.monotonic() + LOOK_SECONDS
            while len(self._workers) < self._count:
                self._workers.append(self._start())
            for worker in self._ended():
                if not self._signals:
                    self._handle_death(worker)
            if not has_announced and sum(worker.is_ready for worker in self._workers) == self._count:
                has_announced = True
                on_ready()

    def _ended(self) -> list[_Worker]:
        start = time.monotonic()
        wait([worker.channel for worker in self._workers], CHECK_SECONDS)
        time.sleep(0.01)  # A channel is readable from the moment that its worker begins to exit.
        for worker in self._workers:
            # Time in which the parent was suspended too does not count as the worker's silence.
            worker.listen(min(time.monotonic() - start, 2 * CHECK_SECONDS), self._watch.current)
        ended = [worker for worker in self._workers if worker.process.poll() is not None]
        for worker in ended:
            self._workers.remove(worker)
            worker.channel.close()
            mark_process_dead(worker.process.pid, self._metrics)  # type: ignore[no-untyped-call]
        return ended

    def _handle_death(self, worker: _Worker) -> None:
        """Log the death, or raise if a replacement would only die too, so that the service manager notices."""
        now = time.monotonic()
        self._deaths = [*(it for it in self._deaths if it > now - DEATHS_WINDOW_SECONDS), now]
        if not worker.is_ready and worker.process.returncode > 0:
            raise JobrelayError(f"{worker.outcome} before it was ready.")
        if len(self._deaths) > DEATHS_PER_WORKER_MAX * self._count:
            raise JobrelayError(f"{worker.outcome}. That makes {len(self._deaths)} in {DEATHS_WINDOW_SECONDS} seconds.")
        log.error("%s. Starting another.", worker.outcome)

    def _stop_all(self) -> list[str]:
        """Stop every worker, and describe each that did not exit cleanly."""
        failures = []
        for worker in self._workers:
            worker.process.terminate()
        while self._workers:
            if is_forced := self._signals > 1:
                for worker in self._workers:
                    worker.process.kill()
            ended = self._ended()
            failures += [it.outcome for it in ended if it.is_ready and it.process.returncode and not is_forced]
        return failures


def run_workers(
    watch: SettingsWatch, roles: Collection[str], listener: socket.socket, count: int, on_ready: Callable[[], None]
) -> None:
    with tempfile.TemporaryDirectory(prefix="jobrelay-metrics-") as metrics:
        parent = _Parent(watch, lambda: _Worker(watch.current, roles, listener, metrics), count, metrics)
        parent.run(listener, on_ready)
