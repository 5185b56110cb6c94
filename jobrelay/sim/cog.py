"""A simulator of a Cog server that runs without an upload URL."""

from dataclasses import dataclass
from typing import Any, ClassVar
from uuid import uuid4

import msgspec
from aiohttp import web

from jobrelay.sim.files import as_data_uri
from jobrelay.sim.job import OUTCOMES, Event, Job
from jobrelay.sim.outputs import build_output
from jobrelay.sim.refusal import Refusal, decode, invalid
from jobrelay.sim.script import script_of
from jobrelay.sim.sender import Message
from jobrelay.sim.server import json_response
from jobrelay.sim.simulator import Simulator
from jobrelay.sim.traits import Traits

UPLOAD_ERROR = "Failed to upload output: upload returned status 403 Forbidden"
ERRORS = {
    "failed": "Prediction failed: ValueError: The simulated model failed.",
    "upload_refused": UPLOAD_ERROR,
    "false_success": UPLOAD_ERROR,
}


class CreateBody(msgspec.Struct):
    input: dict[str, Any] = {}
    id: str | None = None
    webhook: str | None = None
    webhook_events_filter: tuple[Event, ...] = ("start", "output", "logs", "completed")


@dataclass(slots=True, kw_only=True, eq=False)
class Prediction(Job):
    named: bool
    asynchronous: bool


class CogSim(Simulator[Prediction]):
    kind = "cog"
    model = "predictor"
    ends = (*OUTCOMES, "upload_refused", "false_success")
    words: ClassVar = {"upload_refused": "failed", "false_success": "succeeded"}
    traits = Traits(
        has_webhooks=True,
        progress_webhooks=True,
        can_read=False,
        can_cancel=True,
        inline_files=True,
        lost_create_found_by=("webhook", "own_id"),
    )
    # This is Cog's WEBHOOK_AUTH_TOKEN.
    webhook_token: str | None = None

    def account(self) -> dict[str, Any]:
        return {name: value for name, value in super().account().items() if name != "api_key"}

    def routes(self) -> list[web.RouteDef]:
        return [
            self.route("POST", "/predictions", self._create, "create", public=True),
            self.route("PUT", "/predictions/{id}", self._create, "create", public=True),
            self.route("POST", "/predictions/{id}/cancel", self._cancel, "cancel", public=True),
            self.route("GET", "/health-check", self._health, public=True),
        ]

    def refuse(self, refusal: Refusal) -> web.Response:
        if refusal.field:
            return json_response({"detail": [{"loc": ["body", refusal.field], "msg": refusal.detail}]}, 422)
        return super().refuse(refusal)

    def sign(self, message: Message, timestamp: int, secret: str) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.webhook_token}"} if self.webhook_token else {}

    def retries(self, answer: int | None, tries: int) -> bool:
        return answer in (None, 429, 500, 502, 503, 504)

    def statuses_after_end(self, job: Prediction) -> tuple[str, ...]:
        return ("upload_refused", "false_success") if self.faults.cog_0_16 and job.status == "upload_refused" else ()

    def view(self, job: Prediction, status: str) -> dict[str, object]:
        ended = status in self.ends
        view: dict[str, object] = {"id": job.id, "status": self.word(status)}
        view["logs"] = job.logs if ended or job.steps else ""
        view["metrics"] = {"predict_time": job.seconds_run, **job.script.metrics} if ended else {}
        if self.faults.cog_0_16:
            view |= {"id": job.id if job.named else None, "input": job.input, "output": None, "created_at": None}
            view |= {"started_at": job.started_at, "completed_at": job.completed_at if ended else None}
        optional = {"output": self.output(job, status), "error": ERRORS.get(status)}
        return view | {key: value for key, value in optional.items() if value is not None}

    def output(self, job: Prediction, status: str) -> object:
        def place_of(index: int) -> str:
            on_disk = self.faults.cog_0_16 and job.asynchronous
            return f"/outputs/{job.file_name(index)}" if on_disk else as_data_uri(job.file(index))

        return build_output(job, status, place_of, self.page_url(job))

    async def _create(self, request: web.Request) -> web.Response:
        body = decode(await request.read(), CreateBody)
        id = request.match_info.get("id", body.id)
        if body.id not in (None, id):
            raise invalid("id", "prediction ID must match the ID supplied in the URL")
        running = self.jobs.get(id or "")
        if request.method == "PUT" and running and not running.ended:
            self.desk.admit("create")
            return json_response(self.show(running), 202)
        if self._busy() or (running and not running.ended):
            self.injected["slots"] += 1
            if self.faults.cog_0_16:
                raise Refusal(409, "Already running a prediction")
            return json_response({"error": "At capacity - all prediction slots busy", "status": "failed"}, 409)
        job = Prediction(
            id=id or f"pred_{uuid4().hex}",
            named=id is not None,
            asynchronous=request.headers.get("Prefer") == "respond-async",
            model=self.model,
            input=body.input,
            script=script_of(body.input),
            webhook=body.webhook,
            events=body.webhook_events_filter,
        )
        await self.desk.create(job)
        if job.asynchronous:
            reply = self.view(job, "processing") if self.faults.cog_0_16 else {"id": job.id, "status": "starting"}
            return json_response(reply | job.script.extra, 202)
        await self.lifecycle.wait(job, None)
        return json_response(self.show(job))

    async def _cancel(self, request: web.Request) -> web.Response:
        job = self.jobs.get(request.match_info["id"])
        return json_response({}, 200 if job and await self.desk.cancel(job) else 404)

    async def _health(self, request: web.Request) -> web.Response:
        return json_response({"status": "BUSY" if self._busy() else "READY"})

    def _busy(self) -> bool:
        return sum(not job.ended for job in self.jobs.values()) >= self.faults.slots
