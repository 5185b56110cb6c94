"""A simulator of Black Forest Labs' API."""

from datetime import UTC, datetime
from typing import Any, ClassVar

from aiohttp import web

from jobrelay.sim.job import OUTCOMES, Job
from jobrelay.sim.refusal import Refusal, read_object
from jobrelay.sim.script import script_of
from jobrelay.sim.server import json_response
from jobrelay.sim.simulator import Simulator
from jobrelay.sim.traits import Traits

# This path stands for the cluster that runs a task. No other cluster knows the task.
POLLING_PATH = "/us1/v1/get_result"
COST = 3.0
MODERATED = ("Request Moderated", "Content Moderated")


class Task(Job):
    @property
    def file_count(self) -> int:
        return 2 if self.input.get("draft") else 1


class BflSim(Simulator[Task]):
    kind = "http"
    model = "flux-2-pro"
    base_path = "/v1"
    ends = (*OUTCOMES, *MODERATED, "No Card Generated", "Failed")
    words: ClassVar = {
        "starting": "Pending",
        "processing": "Generating",
        "succeeded": "Ready",
        "failed": "Error",
        "canceled": "Error",
    }
    traits = Traits(one_file=True, fixed_output=True, reads_by_id=False)

    def account(self) -> dict[str, Any]:
        return super().account() | {"preset": "bfl"}

    def routes(self) -> list[web.RouteDef]:
        return [
            self.route("GET", POLLING_PATH, self._read, "read"),
            self.route("GET", "/v1/get_result", self._read, "read"),
            self.route("POST", "/v1/{model}", self._create, "create"),
        ]

    def authorized(self, request: web.Request) -> bool:
        return request.headers.get("x-key") == self.api_key

    def refuse(self, refusal: Refusal) -> web.Response:
        body: dict[str, object] = {"detail": refusal.detail}
        if self.faults.other_error_bodies:
            error = "rate_limit_exceeded" if refusal.status == 429 else refusal.phrase.lower().replace(" ", "_")
            body = {"error": error, "message": refusal.detail, "retry_after": refusal.retry_after}
        elif refusal.field:
            body = {"detail": [{"loc": ["body", refusal.field], "msg": refusal.detail}]}
        return json_response(body, refusal.status)

    def view(self, job: Task, status: str) -> dict[str, object]:
        view = _bare(job.id, self.word(status))
        if job.has_output(status):
            view["result"] = {
                "sample": self.file_url(job, 0, sig="a1"),
                "prompt": job.input.get("prompt"),
                "seed": 42,
                **({"draft_cache": self.file_url(job, 1, sig="a2")} if job.file_count > 1 else {}),
            }
            view["cost"] = COST
        if status in MODERATED:
            view["details"] = {"Moderation Reasons": ["Simulated"]}
        return view

    async def _create(self, request: web.Request) -> web.Response:
        input = await read_object(request)
        task = await self.desk.create(Task(model=request.match_info["model"], input=input, script=script_of(input)))
        if "webhook_url" in input:
            return json_response({"id": task.id, "status": "Pending", "webhook_url": input["webhook_url"]})
        polling_url = f"{self.url}{POLLING_PATH}?id={task.id}"
        costs = {"cost": COST, "input_mp": 0.0, "output_mp": 1.0}
        return json_response({"id": task.id, "polling_url": polling_url, **costs, **task.script.extra})

    async def _read(self, request: web.Request) -> web.Response:
        id = request.query.get("id", "")
        task = self.jobs.get(id)
        if task is None or request.path != POLLING_PATH or self._hidden(task):
            return json_response(_bare(id, "Task not found"), 200 if self.faults.other_error_bodies else 404)
        view = self.show(self.desk.read(task))
        return json_response(view, 503 if view["status"] == "Error" and self.faults.error_as_503 else 200)

    def _hidden(self, task: Task) -> bool:
        too_new = (datetime.now(UTC) - task.created_at).total_seconds() < self.faults.read_delay_seconds
        return too_new or (task.data_removed and self.faults.expired_is_gone)


def _bare(id: str, status: str) -> dict[str, object]:
    return {"id": id, "status": status, "result": None, "progress": None, "details": None, "preview": None}
