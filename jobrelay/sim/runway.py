"""A simulator of Runway's task API."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from aiohttp import web

from jobrelay.sim.job import Job
from jobrelay.sim.refusal import Refusal, invalid, read_object, whole_number
from jobrelay.sim.script import script_of
from jobrelay.sim.server import json_response
from jobrelay.sim.simulator import Simulator
from jobrelay.sim.traits import Traits

VERSION = "2024-11-06"
COST = {"credits": 8}


@dataclass(slots=True, kw_only=True, eq=False)
class Task(Job):
    deleted: bool = False
    # A link carries the number of the poll that gave it. Those below this have expired.
    oldest_link: int = 0

    @property
    def quota(self) -> str:
        return str(self.input["model"])


class RunwaySim(Simulator[Task]):
    kind = "http"
    model = "text_to_image"
    base_path = "/v1"
    words: ClassVar = {
        "starting": "PENDING",
        "processing": "RUNNING",
        "succeeded": "SUCCEEDED",
        "failed": "FAILED",
        "canceled": "CANCELLED",
    }
    traits = Traits(can_cancel=True, cancel_deletes=True, fixed_output=True)

    def account(self) -> dict[str, Any]:
        return super().account() | {"preset": "runway"}

    def job_input(self, script: Mapping[str, object] | None = None) -> dict[str, Any]:
        input = super().job_input(script)
        return {"model": "gen4_image", "promptText": input.pop("prompt"), "ratio": "1024:1024", **input}

    def expire_links(self, id: str) -> None:
        """Spoil the links given so far. The next poll gives fresh ones."""
        self.jobs[id].oldest_link = self.jobs[id].reads + 1

    def routes(self) -> list[web.RouteDef]:
        return [
            self.route("GET", "/v1/tasks/{id}", self._read, "read"),
            self.route("DELETE", "/v1/tasks/{id}", self._delete, "cancel"),
            self.route("POST", "/v1/{kind}", self._create, "create"),
        ]

    def authorized(self, request: web.Request) -> bool:
        if request.headers.get("X-Runway-Version") != VERSION:
            raise Refusal(400, f"The X-Runway-Version header must be {VERSION}.")
        return super().authorized(request)

    def refuse(self, refusal: Refusal) -> web.Response:
        if refusal.status == 402:
            refusal = Refusal(400, "You do not have enough credits to run this task.")
        body: dict[str, object] = {"error": refusal.detail, "docUrl": f"{self.url}/docs"}
        if refusal.field:
            body["issues"] = [{"code": "invalid_value", "path": [refusal.field], "message": refusal.detail}]
        return json_response(body, 400 if refusal.status == 422 else refusal.status)

    def view(self, job: Task, status: str) -> dict[str, object]:
        view: dict[str, object] = {"id": job.id, "createdAt": job.created_at, "status": self.word(status)}
        view["cost" if status in self.ends else "estimatedCost"] = COST
        if status == "canceled" and self.faults.canceled_with_one_l:
            view["status"] = "CANCELED"
        if status == "processing":
            view["progress"] = 0.4
        if status == "failed":
            view |= {"failure": "The simulated model failed.", "failureCode": job.script.error_code}
        if job.has_output(status):
            view["output"] = [self.file_url(job, index, _jwt=job.reads) for index in range(job.file_count)]
        return view

    async def download(self, request: web.Request) -> web.StreamResponse:
        task = self.desk.find(request.match_info["id"])
        if whole_number(request, "_jwt", 0, 2**31, least=0) < task.oldest_link:
            raise Refusal(401, "The link has expired.")
        return await super().download(request)

    async def _create(self, request: web.Request) -> web.Response:
        input = await read_object(request)
        if not isinstance(input.get("model"), str):
            raise invalid("model", "model: Required")
        task = await self.desk.create(Task(model=request.match_info["kind"], input=input, script=script_of(input)))
        return json_response({"id": task.id, "estimatedCost": COST, **task.script.extra})

    async def _read(self, request: web.Request) -> web.Response:
        task = self.desk.find(request.match_info["id"])
        if task.deleted and (task.status != "canceled" or self.faults.canceled_is_gone):
            raise Refusal(404)
        return json_response(self.show(self.desk.read(task)))

    async def _delete(self, request: web.Request) -> web.Response:
        task = self.desk.find(request.match_info["id"])
        if task.deleted:
            raise Refusal(404)
        try:
            await self.desk.cancel(task)
        finally:
            # The task is deleted even if the reply is lost.
            if task.cancel_requested and task.ended:
                task.deleted = task.data_removed = True
        return web.Response(status=204)
