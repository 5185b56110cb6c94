"""The routes about predictions that exist: read, list, cancel and download."""

from aiohttp import web

from jobrelay.sim.dice import Dice
from jobrelay.sim.downloads import serve_file
from jobrelay.sim.faults import HANG_UP, CallKind
from jobrelay.sim.replicate.lifecycle import Lifecycle
from jobrelay.sim.replicate.listing import list_page
from jobrelay.sim.replicate.prediction import Prediction
from jobrelay.sim.replicate.problems import Problem, failure, problem
from jobrelay.sim.replicate.views import Views
from jobrelay.sim.server import NoReply, json_response


class Lookups:
    def __init__(self, predictions: dict[str, Prediction], dice: Dice, lifecycle: Lifecycle, views: Views) -> None:
        self._predictions = predictions
        self._dice = dice
        self._faults = dice.faults
        self._lifecycle = lifecycle
        self._views = views

    async def read(self, request: web.Request) -> web.Response:
        prediction = self._find(request)
        prediction.reads += 1
        if self._fail_next("read"):
            raise NoReply
        occasion = f"{prediction.occasion}/{prediction.reads}"
        if self._dice.strikes("read_429", occasion):
            raise failure(429, self._faults)
        if self._dice.strikes("read_5xx", occasion):
            raise problem(503)
        return json_response(self._views.full(prediction))

    async def page(self, request: web.Request) -> web.Response:
        if self._fail_next("list"):
            raise NoReply
        oldest_first = list(self._predictions.values())
        delay_seconds = self._faults.list_delay_seconds
        return json_response(list_page(oldest_first, request.query, self._views, delay_seconds))

    async def cancel(self, request: web.Request) -> web.Response:
        prediction = self._find(request)
        prediction.cancels += 1
        lose_reply = self._fail_next("cancel")
        if self._dice.strikes("hanging_cancel", f"{prediction.occasion}/{prediction.cancels}"):
            await self._dice.until_lifted("hanging_cancel")
        status = self._faults.cancel_finished_status if prediction.ended else 200
        self._lifecycle.end(prediction, "canceled")
        if lose_reply:
            raise NoReply
        if status != 200:
            raise Problem(status, "Cannot cancel", "The prediction has already ended.")
        return json_response(self._views.full(prediction))

    async def download(self, request: web.Request) -> web.StreamResponse:
        prediction = self._predictions.get(request.match_info["id"])
        if prediction is None:
            return problem(404).response()
        prediction.downloads += 1
        index = int(request.match_info["index"])
        if prediction.data_removed or index >= prediction.script.file_count:
            return problem(404).response()
        occasion = f"{prediction.occasion}/{prediction.downloads}"
        return await serve_file(request, prediction.file(index), self._dice, occasion)

    def _find(self, request: web.Request) -> Prediction:
        prediction = self._predictions.get(request.match_info["id"])
        if prediction is None:
            raise problem(404)
        return prediction

    def _fail_next(self, kind: CallKind) -> bool:
        """Raise the next scripted failure, if any. Return whether it is to lose the reply instead."""
        status = self._dice.next_failure(kind)
        if status:
            raise failure(status, self._faults)
        return status == HANG_UP
