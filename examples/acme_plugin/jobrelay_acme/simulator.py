"""Acme's routes, for `jobrelay conformance jobrelay_acme.simulator:AcmeSim`."""

from typing import ClassVar

from jobrelay.sim.job import Job
from jobrelay.sim.refusal import invalid, read_object
from jobrelay.sim.script import script_of
from jobrelay.sim.server import json_response
from jobrelay.sim.simulator import Simulator
from jobrelay.sim.traits import Traits

REGION = "antarctica"


class AcmeSim(Simulator[Job]):
    kind = "acme"
    model = "painter"
    traits = Traits(has_webhooks=True, can_cancel=True, lost_create_found_by=("webhook",))
    words: ClassVar = {
        "starting": "WAITING",
        "processing": "BUSY",
        "succeeded": "DONE",
        "failed": "BROKEN",
        "canceled": "STOPPED",
    }

    def account(self):
        return super().account() | {"options": {"region": REGION}}

    def routes(self):
        return [
            self.route("POST", "/jobs", self.create, "create"),
            self.route("GET", "/jobs/{id}", self.read, "read"),
            self.route("POST", "/jobs/{id}/stop", self.stop, "cancel"),
        ]

    def view(self, job, status):
        problem = "Out of paint." if status == "failed" else None
        return {"id": job.id, "state": self.word(status), "files": self.output(job, status), "problem": problem}

    async def create(self, request):
        body = await read_object(request)
        if body["region"] != REGION:
            raise invalid("region", f"This account is in {REGION}.")
        job = Job(model=body["model"], input=body["input"], script=script_of(body["input"]), webhook=body["notify"])
        return json_response(self.show(await self.desk.create(job)))

    async def read(self, request):
        return json_response(self.show(self.desk.read(self.desk.find(request.match_info["id"]))))

    async def stop(self, request):
        return json_response(self.show(await self.desk.cancel_or_refuse(self.desk.find(request.match_info["id"]))))
