"""Moves predictions through their statuses, on timers."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime

from jobrelay.sim.faults import Faults
from jobrelay.sim.replicate.prediction import OPEN, Prediction
from jobrelay.sim.replicate.webhooks import Webhooks
from jobrelay.sim.schedule import Schedule


class Lifecycle:
    """Timers are never canceled: each does nothing if the prediction has moved on."""

    def __init__(self, faults: Faults, schedule: Schedule, webhooks: Webhooks, run_seconds: float) -> None:
        self._faults = faults
        self._schedule = schedule
        self._webhooks = webhooks
        self._run_seconds = run_seconds
        self._waiters: dict[str, asyncio.Event] = {}

    async def launch(self, prediction: Prediction) -> None:
        script = prediction.script
        if script.immediate or script.webhook_before_reply:
            attempts = self.end(prediction, script.status)
            if script.webhook_before_reply and attempts:
                await asyncio.wait(attempts)
            return
        if script.hold != "starting":
            self._schedule.after(script.start_seconds, lambda: self._start(prediction))
        if prediction.deadline:
            seconds = (prediction.deadline - prediction.created_at).total_seconds()
            self._schedule.after(seconds, lambda: self._pass_deadline(prediction))

    def end(self, prediction: Prediction, status: str, webhook: bool = True) -> list[asyncio.Task[None]]:
        """Return the tasks of the first delivery attempts. After an unknown status it can be ended again."""
        if prediction.ended:
            return []
        prediction.status = status
        if prediction.ended:
            prediction.completed_at = datetime.now(UTC)
            if (lifetime := self._faults.file_lifetime_seconds) is not None:
                self._schedule.after(lifetime, lambda: self.expire(prediction))
        if waiter := self._waiters.get(prediction.id):
            waiter.set()
        return self._webhooks.ended(prediction) if webhook else []

    def expire(self, prediction: Prediction) -> None:
        prediction.data_removed = True

    async def wait(self, prediction: Prediction, seconds: float) -> None:
        if prediction.status not in OPEN:
            return
        self._waiters[prediction.id] = ended = asyncio.Event()
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(ended.wait(), seconds)
        finally:
            del self._waiters[prediction.id]

    def _start(self, prediction: Prediction) -> None:
        if prediction.status != "starting":
            return
        script = prediction.script
        if script.status == "aborted" and not script.hold:
            self.end(prediction, "aborted")
            return
        prediction.status = "processing"
        prediction.started_at = datetime.now(UTC)
        self._webhooks.started(prediction)
        if not script.hold:
            seconds = self._run_seconds if script.run_seconds is None else script.run_seconds
            self._schedule.after(seconds, lambda: self.end(prediction, script.status))

    def _pass_deadline(self, prediction: Prediction) -> None:
        self.end(prediction, "aborted" if prediction.status == "starting" else "canceled")
