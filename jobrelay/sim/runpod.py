"""A simulator of Runpod's queue-based serverless endpoints."""

from typing import Any, ClassVar
from uuid import uuid4

import msgspec
from aiohttp import web

from jobrelay.sim.files import as_base64, as_data_uri
from jobrelay.sim.job import OUTCOMES, Job
from jobrelay.sim.refusal import Refusal, decode
from jobrelay.sim.script import script_of
from jobrelay.sim.server import json_response
from jobrelay.sim.simulator import Simulator
from jobrelay.sim.traits import Traits

WEBHOOK_TRIES = 3
# An uncaught exception comes as JSON inside a string.
ERROR = msgspec.json.encode(
    {
        "error_type": "<class 'ValueError'>",
        "error_message": "The simulated model failed.",
        "error_traceback": "Traceback (most recent call last):\nValueError: The simulated model failed.\n",
        "hostname": "simulated",
        "worker_id": "simulated",
        "runpod_version": "1.12.0",
    }
).decode()


class RunBody(msgspec.Struct):
    input: dict[str, Any]
    webhook: str | None = None


class RunpodSim(Simulator[Job]):
    kind = "runpod"
    model = "simulated-endpoint"
    base_path = "/v2"
    ends = (*OUTCOMES, "timed_out")
    words: ClassVar = {
        "starting": "IN_QUEUE",
        "processing": "IN_PROGRESS",
        "succeeded": "COMPLETED",
        "failed": "FAILED",
        "canceled": "CANCELLED",
        "timed_out": "TIMED_OUT",
    }
    traits = Traits(has_webhooks=True, can_cancel=True, lost_create_found_by=("webhook",))

    def routes(self) -> list[web.RouteDef]:
        return [
            self.route("POST", "/v2/{endpoint}/run", self._create, "create"),
            self.route("GET", "/v2/{endpoint}/status/{id}", self._read, "read"),
            self.route("POST", "/v2/{endpoint}/cancel/{id}", self._cancel, "cancel"),
        ]

    def refuse(self, refusal: Refusal) -> web.Response:
        status = 400 if refusal.status == 422 else refusal.status
        if self.faults.other_error_bodies:
            return web.Response(status=status, text=refusal.detail)
        return json_response({"error": refusal.detail}, status)

    def retries(self, answer: int | None, tries: int) -> bool:
        return answer != 200 and tries < WEBHOOK_TRIES

    def view(self, job: Job, status: str) -> dict[str, object]:
        view: dict[str, object] = {"id": job.id, "status": self.word(status)}
        if status != "starting":
            waited = (job.started_at or job.created_at) - job.created_at
            view |= {"delayTime": int(waited.total_seconds() * 1000), "workerId": "simulated"}
        if status in self.ends:
            view["executionTime"] = int(job.seconds_run * 1000)
        if status == "failed":
            view["error"] = ERROR
        if (output := self.output(job, status)) not in (None, {}):
            view["output"] = output
        return view

    def webhook_body(self, job: Job, status: str) -> dict[str, object] | None:
        if self.faults.empty_webhook:
            return None
        return self.view(job, status) | {"input": job.input, "webhook": job.webhook}

    def output(self, job: Job, status: str) -> object:
        if status == "processing" and job.script.progress:
            return job.script.progress
        shape, files = job.script.shape, job.files(status)
        if not files or shape not in (None, "data_uri", "base64"):
            return super().output(job, status)
        if len(files) == 1 and shape != "base64":
            return {"image_url": as_data_uri(files[0]) if shape else self.file_url(job, 0)}
        if shape == "data_uri":
            return {"images": [as_data_uri(file) for file in files]}
        # The ComfyUI worker answers in this shape.
        return {
            "images": [
                {"filename": job.file_name(index), "type": shape or "s3_url"}
                | {"data": as_base64(file) if shape else self.file_url(job, index)}
                for index, file in enumerate(files)
            ]
        }

    async def _create(self, request: web.Request) -> web.Response:
        body = decode(await request.read(), RunBody)
        endpoint = request.match_info["endpoint"]
        job = Job(id=f"{uuid4()}-u1", model=endpoint, input=body.input, script=script_of(body.input))
        job.webhook = body.webhook
        return json_response(self.view(await self.desk.create(job), "starting") | job.script.extra)

    async def _read(self, request: web.Request) -> web.Response:
        return json_response(self.show(self.desk.read(self._find(request))))

    async def _cancel(self, request: web.Request) -> web.Response:
        job = await self.desk.cancel_or_refuse(self._find(request))
        status = "canceled" if self.faults.cancel_always_says_canceled or not job.ended else job.status
        return json_response({"id": job.id, "status": self.word(status)})

    def _find(self, request: web.Request) -> Job:
        job = self.desk.find(request.match_info["id"])
        if job.data_removed or job.model != request.match_info["endpoint"]:
            raise Refusal(404)
        return job
