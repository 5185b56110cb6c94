"""Moves jobs through their statuses, on timers."""

import asyncio
import time
from collections.abc import Collection
from contextlib import suppress
from typing import Generic

from jobrelay.sim.faults import Faults
from jobrelay.sim.job import OPEN, J
from jobrelay.sim.schedule import Schedule
from jobrelay.sim.webhooks import Attempts, Webhooks


class Lifecycle(Generic[J]):
    """Timers are never canceled: each does nothing if the job has moved on."""

    def __init__(
        self, faults: Faults, schedule: Schedule, webhooks: Webhooks[J], ends: Collection[str], run_seconds: float
    ) -> None:
        self._faults = faults
        self._schedule = schedule
        self._webhooks = webhooks
        self._ends = ends
        self._run_seconds = run_seconds
        self._watchers: dict[str, asyncio.Event] = {}

    async def launch(self, job: J) -> None:
        script = job.script
        if script.immediate or script.webhook_before_reply:
            attempts = self.end(job, script.status)
            if script.webhook_before_reply and attempts:
                await asyncio.wait(attempts)
            return
        if script.hold != "starting":
            self._schedule.after(script.start_seconds, lambda: self.start(job))
        if job.deadline:
            seconds = (job.deadline - job.created_at).total_seconds()
            self._schedule.after(seconds, lambda: self.end(job, "aborted" if job.status == "starting" else "canceled"))

    def start(self, job: J) -> Attempts:
        script = job.script
        if job.status != "starting":
            return []
        if script.status == "aborted" and not script.hold:
            return self.end(job, "aborted")
        job.status = "processing"
        job.started_at = job.now()
        if not script.hold:
            seconds = self._run_seconds if script.run_seconds is None else script.run_seconds
            if script.tokens:
                self._schedule.spawn(self._generate(job, len(script.tokens), seconds))
            else:
                self._schedule.after(seconds, lambda: self.end(job, script.status))
        return self._webhooks.started(job)

    def step(self, job: J, webhook: bool = True) -> Attempts:
        """Add the next token and its line of logs, if there is one."""
        if job.status != "processing" or job.steps >= len(job.script.tokens):
            return []
        job.steps += 1
        self._wake(job)
        return self._webhooks.stepped(job) if webhook else []

    def end(self, job: J, status: str, webhook: bool = True) -> Attempts:
        """End the job. A job that was given an unknown status can be ended again."""
        if job.ended:
            return []
        job.status = status
        if job.has_output(status):
            job.steps = len(job.script.tokens)
        if status in self._ends:
            job.completed_at = job.now()
            if (lifetime := self._faults.file_lifetime_seconds) is not None:
                self._schedule.after(lifetime, lambda: self.expire(job))
            job.on_end()
        self._wake(job)
        return self._webhooks.ended(job) if webhook else []

    def expire(self, job: J) -> None:
        job.data_removed = True

    async def changed(self, job: J) -> None:
        """Wait for the job's next token or its end."""
        await self._watchers.setdefault(job.id, asyncio.Event()).wait()

    async def wait(self, job: J, seconds: float | None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while job.status in OPEN:
                    await self.changed(job)

    async def _generate(self, job: J, tokens: int, seconds: float) -> None:
        quiet_until = 0.0
        for _ in range(tokens):
            await asyncio.sleep(seconds / (tokens + 1))
            if announce := time.monotonic() >= quiet_until:
                quiet_until = time.monotonic() + self._faults.progress_webhook_seconds
            self.step(job, announce)
        await asyncio.sleep(seconds / (tokens + 1))
        self.end(job, job.script.status)

    def _wake(self, job: J) -> None:
        if watcher := self._watchers.pop(job.id, None):
            watcher.set()
