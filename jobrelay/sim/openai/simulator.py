"""OpenAI's routes."""

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any
from uuid import uuid4

import msgspec
from aiohttp import web

from jobrelay.sim.job import OUTCOMES
from jobrelay.sim.openai.jobs import ENDS, Batch, Response
from jobrelay.sim.openai.parsing import parse_batch, parse_response
from jobrelay.sim.refusal import Refusal, invalid, read_form, read_object, whole_number
from jobrelay.sim.server import NoReply, json_response
from jobrelay.sim.simulator import Simulator
from jobrelay.sim.traits import Traits

JOB = "/v1/{collection:batches|responses}/{id}"
MODEL = "gpt-simulated"
# This maps a refusal's status to the status, type and code that OpenAI answers with.
ERRORS = {
    401: (401, "invalid_request_error", "invalid_api_key"),
    402: (429, "insufficient_quota", "insufficient_quota"),
    422: (400, "invalid_request_error", None),
    429: (429, "requests", "rate_limit_exceeded"),
}


class OpenAISim(Simulator[Batch | Response]):
    """Serves both kinds of job. Its `model`, `job_input` and `traits` are those of a response."""

    kind = "openai"
    model = MODEL
    base_path = "/v1"
    ends = (*OUTCOMES, "expired", "incomplete")
    traits = Traits(
        has_webhooks=True,
        signs_webhooks=True,
        account_webhooks=True,
        thin_webhooks=True,
        can_cancel=True,
        inline_files=True,
        keyed_files=True,
        lost_create_found_by=("webhook",),
    )

    def account(self) -> dict[str, Any]:
        return super().account() | {"webhook_secret": self.webhook_secret}

    def job_input(self, script: Mapping[str, object] | None = None) -> dict[str, Any]:
        return _response_input(script)

    def batch_input(self, script: Mapping[str, object] | None = None, rows: int = 2) -> dict[str, Any]:
        requests = [{"custom_id": f"row-{n}", "body": {"model": MODEL, **_response_input(script)}} for n in range(rows)]
        return {"endpoint": "/v1/responses", "requests": requests}

    def routes(self) -> list[web.RouteDef]:
        container_file = r"/v1/containers/cntr_{id}/files/cfile_{index:\d{1,6}}/content"
        return [
            self.route("POST", "/v1/files", self._upload, "upload"),
            self.route("GET", "/v1/files/{id}/content", self._batch_file, "download"),
            self.route("GET", container_file, super().download, "download"),
            self.route("POST", "/v1/batches", self._create_batch, "create"),
            self.route("GET", "/v1/batches", self._list, "list"),
            self.route("POST", "/v1/responses", self._create_response, "create"),
            self.route("GET", JOB, self._read, "read"),
            self.route("POST", JOB + "/cancel", self._cancel, "cancel"),
        ]

    async def download(self, request: web.Request) -> web.StreamResponse:
        """No file is public."""
        raise Refusal(404)

    def refuse(self, refusal: Refusal) -> web.Response:
        other = "server_error" if refusal.status >= 500 else "invalid_request_error"
        status, type, code = ERRORS.get(refusal.status, (refusal.status, other, None))
        error = {"message": refusal.detail, "type": type, "param": refusal.field, "code": code}
        return json_response({"error": error}, status)

    def retries(self, answer: int | None, tries: int) -> bool:
        return answer is None or answer >= 300

    def view(self, job: Batch | Response, status: str) -> dict[str, object]:
        return job.view(status) if isinstance(job, Batch) else job.view(status, self.page_url(job))

    def webhook_body(self, job: Batch | Response, status: str) -> dict[str, object]:
        type = f"{'batch' if isinstance(job, Batch) else 'response'}.{ENDS.get(status, status)}"
        event = {"object": "event", "id": f"evt_{uuid4().hex}", "created_at": int(time.time())}
        return {**event, "type": type, "data": {"id": job.id}}

    async def _upload(self, request: web.Request) -> web.Response:
        lose_reply = self.desk.fail_next("upload")
        file, fields = await read_form(request, "file")
        if fields.get("purpose") != "batch":
            raise invalid("purpose", "Only the purpose 'batch' is simulated.")
        id = f"file-{uuid4().hex}"
        self.uploads[id] = file
        if lose_reply:
            raise NoReply
        stored = {"id": id, "object": "file", "purpose": "batch", "status": "processed"}
        return json_response({**stored, "bytes": file.size, "filename": file.name, "created_at": int(time.time())})

    async def _batch_file(self, request: web.Request) -> web.StreamResponse:
        id = request.match_info["id"]
        batch = self.desk.find(id.removeprefix("file-").rpartition("-")[0])
        names = [file.name for file in batch.files(batch.status)]
        if id not in names:
            raise Refusal(404)
        return await self.desk.download(request, batch, names.index(id))

    async def _create_batch(self, request: web.Request) -> web.Response:
        return await self._create(parse_batch(await request.read(), self.uploads))

    async def _create_response(self, request: web.Request) -> web.Response:
        return await self._create(parse_response(await read_object(request)))

    async def _create(self, job: Batch | Response) -> web.Response:
        await self.desk.create(job)
        return json_response(self.view(job, job.status if job.script.immediate else "starting") | job.script.extra)

    async def _read(self, request: web.Request) -> web.Response:
        job, include = self.desk.read(self._find(request)), request.query.getall("include[]", [])
        if "reasoning.encrypted_content" in include:
            raise invalid("include", "Encrypted content cannot be requested for persisted responses.")
        if include and isinstance(job, Response):
            return json_response(job.view(job.status, self.page_url(job), include))
        return json_response(self.show(job))

    async def _cancel(self, request: web.Request) -> web.Response:
        job = self._find(request)
        was_open = not job.ended
        await self.desk.cancel_or_refuse(job)
        if isinstance(job, Batch) and was_open and job.status == "canceled":
            return json_response(job.view("processing"))
        return json_response(self.show(job))

    def _find(self, request: web.Request) -> Batch | Response:
        job = self.desk.find(request.match_info["id"])
        # Expiry removes a response whose result is inline. Any other job loses only its files.
        gone = job.data_removed and isinstance(job, Response) and not job.in_container
        if gone or isinstance(job, Batch) != (request.match_info["collection"] == "batches"):
            raise Refusal(404)
        return job

    async def _list(self, request: web.Request) -> web.Response:
        ids = [job.id for job in self.desk.listed() if isinstance(job, Batch)]
        if not self.faults.list_oldest_first:
            ids.reverse()
        if after := request.query.get("after"):
            if after not in ids:
                raise invalid("after", f"No such batch: {after}")
            ids = ids[ids.index(after) + 1 :]
        page = ids[: whole_number(request, "limit", 20, 100)]
        ends = {"first_id": page[0] if page else None, "last_id": page[-1] if page else None}
        data = [self.show(self.jobs[id]) for id in page]
        return json_response({"object": "list", "data": data, **ends, "has_more": len(page) < len(ids)})


class OpenAIBatchSim(OpenAISim):
    """The same server, with the `model`, `job_input` and `traits` of a batch."""

    model = "batch"
    traits = replace(
        OpenAISim.traits,
        inline_files=False,
        one_file=True,
        fixed_output=True,
        lost_create_found_by=("webhook", "reference"),
    )

    def job_input(self, script: Mapping[str, object] | None = None) -> dict[str, Any]:
        return self.batch_input(script)


def _response_input(script: Mapping[str, object] | None) -> dict[str, Any]:
    return {"input": f"a lighthouse {uuid4().hex}", "metadata": {"sim": msgspec.json.encode(script or {}).decode()}}
