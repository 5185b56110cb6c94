"""The three create routes. A fault before the bill is a refusal; one after it leaves the caller in doubt."""

import asyncio
import math
from datetime import UTC, datetime

import msgspec
from aiohttp import web

from jobrelay.sim.dice import Dice
from jobrelay.sim.faults import HANG_UP
from jobrelay.sim.limiter import CreateLimiter
from jobrelay.sim.replicate import parsing
from jobrelay.sim.replicate.lifecycle import Lifecycle
from jobrelay.sim.replicate.prediction import OPEN, Prediction
from jobrelay.sim.replicate.problems import failure, invalid, problem, throttled
from jobrelay.sim.replicate.views import Views
from jobrelay.sim.server import NoReply, json_response


class Creates:
    def __init__(self, predictions: dict[str, Prediction], dice: Dice, lifecycle: Lifecycle, views: Views) -> None:
        self.bills: list[tuple[str, dict[str, object]]] = []
        self._predictions = predictions
        self._dice = dice
        self._lifecycle = lifecycle
        self._views = views
        self._limiter = CreateLimiter(dice.faults)

    async def create(self, request: web.Request) -> web.Response:
        body = parsing.parse_body(await request.read())
        target = parsing.parse_target(request.match_info, body.version)
        script = parsing.parse_script(body)
        wait_seconds = parsing.parse_wait(request.headers.get("Prefer"))
        cancel_after = parsing.parse_cancel_after(request.headers.get("Cancel-After"))

        scripted_failure = self._dice.next_failure("create")
        if scripted_failure:
            raise failure(scripted_failure, self._dice.faults)
        # Before the occasion is counted, since how often these refuse depends on timing.
        self._check_account()
        occasion = self._dice.occasion(msgspec.json.encode(body.input, order="sorted"))
        if self._dice.strikes("create_429", occasion):
            raise failure(429, self._dice.faults)
        if self._dice.strikes("create_5xx", occasion):
            raise problem(503)
        if script.reject is not None:
            raise invalid("input", script.reject)

        now = datetime.now(UTC)
        prediction = Prediction(
            occasion=occasion,
            target=target,
            input=body.input,
            script=script,
            webhook=body.webhook,
            webhook_events_filter=body.webhook_events_filter,
            created_at=now,
            deadline=now + cancel_after if cancel_after else None,
        )
        self._predictions[prediction.id] = prediction
        self.bills.append((prediction.id, prediction.input))
        await self._lifecycle.launch(prediction)
        await self._spoil_reply(occasion, lost=scripted_failure == HANG_UP)
        return await self._reply(prediction, wait_seconds)

    def _check_account(self) -> None:
        faults = self._dice.faults
        if faults.account_status:
            self._dice.injected["account_status"] += 1
            raise problem(faults.account_status)
        if seconds := self._limiter.take():
            self._dice.injected["creates_per_second"] += 1
            raise throttled(math.ceil(seconds), faults)

    async def _spoil_reply(self, occasion: str, lost: bool) -> None:
        if self._dice.strikes("slow_create", occasion):
            await asyncio.sleep(self._dice.faults.slow_seconds)
        if lost or self._dice.strikes("lost_create_reply", occasion):
            raise NoReply
        if self._dice.strikes("create_5xx_after", occasion):
            raise problem(502)

    async def _reply(self, prediction: Prediction, wait_seconds: int | None) -> web.Response:
        if wait_seconds:
            await self._lifecycle.wait(prediction, wait_seconds)
        # A wait that runs out reads `starting`, even if the model is running.
        shows_end = (wait_seconds or prediction.script.immediate) and prediction.status not in OPEN
        response = json_response((self._views.full if shows_end else self._views.created)(prediction), 201)
        if wait_seconds:
            response.headers["Preference-Applied"] = f"wait={wait_seconds}"
        return response
