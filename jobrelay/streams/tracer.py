"""Traces, made from the ledger once a job is announced: its life spans hours, processes and restarts."""

import asyncio
import logging
import random
from collections import deque
from datetime import UTC, datetime

from jobrelay.ledger.ledger import Ledger
from jobrelay.ledger.reads import load_jobs
from jobrelay.ledger.vitals import state_entries
from jobrelay.runtime import metrics
from jobrelay.runtime.loops import pause
from jobrelay.schemas.errors import SettingsError, Unavailable

log = logging.getLogger(__name__)

# Spans are made under the same interpreter lock as jobs, so their share of it is bounded.
JOBS_PER_ROUND = 100
ROUND_SECONDS = 0.5
WAITING_MAX = 10_000


class Tracer:
    def __init__(self, ledger: Ledger) -> None:
        try:
            from jobrelay.streams.spans import SpanSender
        except ImportError:
            raise SettingsError(
                "telemetry.otlp_endpoint is set, but OpenTelemetry is missing. Install `jobrelay[traces]`."
            ) from None
        self._database = ledger.database
        self._ratio = ledger.settings.telemetry.trace_ratio
        self._sender = SpanSender(ledger.settings.telemetry)
        self._waiting: deque[tuple[str, datetime]] = deque()

    def add(self, job_id: str, *, has_parent: bool) -> None:
        if has_parent or random.random() < self._ratio:
            if len(self._waiting) < WAITING_MAX:
                self._waiting.append((job_id, datetime.now(UTC)))
            else:
                metrics.traces("dropped").inc()

    async def run(self, stop: asyncio.Event) -> None:
        """Makes one last round after `stop`. No failure here may stop the publisher, so a trace can be lost."""
        while not stop.is_set():
            await pause(stop, ROUND_SECONDS)
            announced = dict(self._waiting.popleft() for _ in range(min(JOBS_PER_ROUND, len(self._waiting))))
            if not announced:
                continue
            try:
                await self._send(announced)
            except Exception as error:
                log.warning("Dropped %d traces: %s", len(announced), error, exc_info=not isinstance(error, Unavailable))
                metrics.traces("dropped").inc(len(announced))

    async def _send(self, announced: dict[str, datetime]) -> None:
        jobs = await load_jobs(self._database, list(announced))
        entries = await state_entries(self._database, list(announced))
        lives = [(job, entries[job_id], announced[job_id]) for job_id, job in jobs.items()]
        metrics.traces("sent").inc(await asyncio.to_thread(self._sender.send, lives))
