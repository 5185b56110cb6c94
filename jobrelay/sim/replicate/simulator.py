"""Puts the simulator together, and lets a test in the same process steer and inspect it."""

import asyncio
import base64
from contextlib import AsyncExitStack
from typing import Self

from jobrelay.schemas.errors import JobrelayError
from jobrelay.sim.control import Bill, control_routes
from jobrelay.sim.courier import Courier
from jobrelay.sim.dice import Dice
from jobrelay.sim.faults import Faults
from jobrelay.sim.replicate.creates import Creates
from jobrelay.sim.replicate.lifecycle import Lifecycle
from jobrelay.sim.replicate.lookups import Lookups
from jobrelay.sim.replicate.prediction import Prediction
from jobrelay.sim.replicate.routes import replicate_routes
from jobrelay.sim.replicate.views import Views
from jobrelay.sim.replicate.webhooks import Webhooks
from jobrelay.sim.schedule import Schedule
from jobrelay.sim.server import Call, listening
from jobrelay.sim.signing import Signer, new_message_id

API_KEY = "simulated-api-key"
WEBHOOK_SECRET = "whsec_" + base64.b64encode(b"simulated-webhook-secret").decode()


class ReplicateSim:
    """Serves on loopback for the length of an `async with` block."""

    def __init__(
        self,
        faults: Faults | None = None,
        seed: int = 0,
        port: int = 0,
        run_seconds: float = 0.05,
        api_key: str = API_KEY,
        webhook_secret: str = WEBHOOK_SECRET,
    ) -> None:
        self.api_key = api_key
        self.webhook_secret = webhook_secret
        self.predictions: dict[str, Prediction] = {}
        self.calls: list[Call] = []
        self._port = port
        self._run_seconds = run_seconds
        self._dice = Dice(faults or Faults(), seed)
        self._signer = Signer(webhook_secret)
        self.injected = self._dice.injected

    @property
    def faults(self) -> Faults:
        return self._dice.faults

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            schedule = Schedule()
            views = Views(self.faults)
            self._courier = Courier(self._dice, schedule, self._signer.headers)
            stack.push_async_callback(self._courier.close)
            stack.push_async_callback(schedule.close)
            self._webhooks = Webhooks(self._courier, self._dice, views)
            self._lifecycle = Lifecycle(self.faults, schedule, self._webhooks, self._run_seconds)
            creates = Creates(self.predictions, self._dice, self._lifecycle, views)
            lookups = Lookups(self.predictions, self._dice, self._lifecycle, views)
            routes = replicate_routes(creates, lookups, self.calls, self.api_key, self.webhook_secret)
            routes += control_routes(self._dice, self._itemized_bills)
            self.url = views.origin = await stack.enter_async_context(listening(routes, self._port))
            self.base_url = f"{self.url}/v1"
            self.bills = creates.bills
            self.deliveries = self._courier.deliveries
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._stack.aclose()

    async def finish(self, id: str | None = None, status: str | None = None, webhook: bool = True) -> None:
        """End one prediction or all held ones, by default as scripted, and wait for the first deliveries."""
        if id is None:
            chosen = [prediction for prediction in self.predictions.values() if prediction.script.hold]
        else:
            chosen = [self.predictions[id]]
        attempts = []
        for prediction in chosen:
            attempts += self._lifecycle.end(prediction, status or prediction.script.status, webhook)
        if attempts:
            await asyncio.wait(attempts)

    async def send_webhook(
        self, id: str, /, status: str | None = None, url: str | None = None, **field_overrides: object
    ) -> int | None:
        """Deliver once, past the filter and the faults. The prediction itself does not change."""
        prediction = self.predictions[id]
        url = url or prediction.webhook
        if url is None:
            raise JobrelayError(f"Prediction {id} has no webhook, so send_webhook needs a url.")
        message = self._webhooks.message(prediction, url, status or prediction.status, field_overrides)
        return await self._courier.attempt(message)

    def expire(self, id: str) -> None:
        """Remove a prediction's input, output, logs and files, as Replicate does after an hour."""
        self._lifecycle.expire(self.predictions[id])

    def webhook_headers(self, body: bytes, timestamp: float | None = None) -> dict[str, str]:
        return self._signer.headers(new_message_id(), body, timestamp)

    def _itemized_bills(self) -> list[Bill]:
        return [
            (
                {
                    "id": prediction.id,
                    "input": prediction.input,
                    "status": prediction.status,
                    "webhook": prediction.webhook,
                    "terminal_webhook_at": self._courier.first_terminal_at.get(prediction.id),
                },
                prediction.files(prediction.status),
            )
            for prediction in self.predictions.values()
        ]
