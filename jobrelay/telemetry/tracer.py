"""Builds each job's trace from the ledger after its end, because a job can span hours, processes and restarts."""

import asyncio
import logging
import random
from collections import deque
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime

from jobrelay.runtime.loops import pause
from jobrelay.schemas.errors import SettingsError, Unavailable
from jobrelay.schemas.records import JobRecord, TimelineEntry
from jobrelay.settings.telemetry import TelemetrySettings
from jobrelay.telemetry import metrics

log = logging.getLogger(__name__)

# Making spans takes CPU time from jobs, so the number in each round is limited.
JOBS_PER_ROUND = 100
ROUND_SECONDS = 0.5
WAITING_MAX = 10_000

Load = Callable[[list[str]], Awaitable[list[tuple[JobRecord, list[TimelineEntry]]]]]


class Tracer:
    def __init__(self, settings: TelemetrySettings, load: Load) -> None:
        try:
            from jobrelay.telemetry.spans import SpanSender
        except ImportError:
            raise SettingsError(
                "telemetry.otlp_endpoint is set, but OpenTelemetry is missing. Install `jobrelay[traces]`."
            ) from None
        self._load = load
        self._ratio = settings.trace_ratio
        self._sender = SpanSender(settings)
        self._waiting: deque[tuple[str, datetime]] = deque()

    def add(self, job_id: str, *, has_parent: bool) -> None:
        if has_parent or random.random() < self._ratio:
            if len(self._waiting) < WAITING_MAX:
                self._waiting.append((job_id, datetime.now(UTC)))
            else:
                metrics.traces("dropped").inc()

    async def run(self, stop: asyncio.Event) -> None:
        """Send traces in rounds, with a last one after `stop`. A failure drops them and never stops the publisher."""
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
        lives = [(job, entries, announced[job.row.job_id]) for job, entries in await self._load(list(announced))]
        metrics.traces("sent").inc(await asyncio.to_thread(self._sender.send, lives))
