"""Which webhooks a prediction sends, and what they hold."""

import asyncio
import zlib
from dataclasses import replace

import msgspec

from jobrelay.sim.courier import Courier, Message
from jobrelay.sim.dice import Dice
from jobrelay.sim.replicate.prediction import TERMINAL, Prediction
from jobrelay.sim.replicate.views import Views
from jobrelay.sim.signing import new_message_id


class Webhooks:
    def __init__(self, courier: Courier, dice: Dice, views: Views) -> None:
        self._courier = courier
        self._dice = dice
        self._views = views

    def started(self, prediction: Prediction) -> None:
        # The model prints all its logs as it starts, so one message serves both events.
        if prediction.webhook and ("start" in prediction.events or "logs" in prediction.events):
            message = self.message(prediction, prediction.webhook, "processing", {})
            self._courier.dispatch(message, f"{prediction.occasion}/start")

    def ended(self, prediction: Prediction) -> list[asyncio.Task[None]]:
        """Return the tasks of the first attempts that start now."""
        url = prediction.webhook
        if not url:
            return []
        tasks = []
        if "output" in prediction.events and prediction.has_output(prediction.status):
            output = self._views.output(prediction, prediction.status)
            message = self.message(prediction, url, "processing", {"output": output})
            tasks.append(self._courier.dispatch(message, f"{prediction.occasion}/output"))
        if "completed" in prediction.events:
            end = self.message(prediction, url, prediction.status, {})
            occasion = f"{prediction.occasion}/completed"
            tasks.append(self._courier.dispatch(end, occasion, lambda: self._followers(prediction, end)))
        return [task for task in tasks if task]

    def message(self, prediction: Prediction, url: str, status: str, fields: dict[str, object]) -> Message:
        body = msgspec.json.encode(self._views.full(prediction, status) | fields)
        return Message(prediction.id, status, url, body, terminal=status in TERMINAL)

    def _followers(self, prediction: Prediction, end: Message) -> list[Message]:
        followers = []
        if self._dice.faults.repeat_terminal_webhook:
            followers.append(replace(end, id=new_message_id()))
        wants_progress = any(event != "completed" for event in prediction.events)
        if wants_progress and self._dice.strikes("reordered_webhook", prediction.occasion):
            followers.append(self.message(prediction, end.url, "processing", {}))
        if self._dice.strikes("invalid_webhook", prediction.occasion):
            followers.append(Message(prediction.id, "invalid", end.url, _spoiled(prediction, end.body)))
        return followers


def _spoiled(prediction: Prediction, body: bytes) -> bytes:
    variants = (
        body[: len(body) // 2],
        b"[" + body + b"]",
        b'{"status":"succeeded"}',
        msgspec.json.encode({"id": prediction.id, "status": {"code": 7}}),
    )
    return variants[zlib.crc32(prediction.occasion.encode()) % len(variants)]
