"""A simulator of fal's queue API."""

import base64
import hashlib
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, ClassVar, NamedTuple

import msgspec
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from jobrelay.sim.files import Blob, as_data_uri
from jobrelay.sim.job import OUTCOMES, Job
from jobrelay.sim.refusal import Refusal, invalid, moment_of, read_object, whole_number
from jobrelay.sim.script import script_of
from jobrelay.sim.sender import Message
from jobrelay.sim.server import json_response
from jobrelay.sim.simulator import Simulator
from jobrelay.sim.traits import Traits

APP = "/{app:(?:(?:workflows|comfy)/)?[^/]+/[^/]+}"
REQUEST = APP + "/requests/{id}"
KEYS_PATH = "/.well-known/jwks.json"
HISTORY_PATH = "/v1/models/requests/by-endpoint"
STORAGE_PATH = "/storage/auth/token"
STORAGE_TOKEN = "simulated-storage-token"


class Failure(NamedTuple):
    status: int
    error: str
    type: str

    @property
    def body(self) -> dict[str, object]:
        if self.status == 422:
            return {"detail": [{"loc": ["body", "prompt"], "msg": self.error, "type": self.type}]}
        return {"detail": self.error, "error_type": self.type}


FAILURES = {
    "failed": Failure(500, "The simulated model failed.", "runner_server_error"),
    "canceled": Failure(499, "Request was cancelled", "client_cancelled"),
    "timed_out": Failure(504, "Request timed out", "request_timeout"),
    "invalid_input": Failure(422, "The prompt breaks the content policy.", "content_policy_violation"),
}


@dataclass(slots=True, kw_only=True, eq=False)
class Request(Job):
    # The app is the model without its sub-path. Only a create accepts the sub-path.
    app: str


class FalSim(Simulator[Request]):
    kind = "fal"
    model = "fal-ai/flux/dev"
    ends = (*OUTCOMES, "timed_out", "invalid_input")
    words: ClassVar = {"starting": "IN_QUEUE", "processing": "IN_PROGRESS", **dict.fromkeys(ends, "COMPLETED")}
    traits = Traits(has_webhooks=True, signs_webhooks=True, can_cancel=True, lost_create_found_by=("webhook", "input"))
    user_id = "simulated-user"
    # The last of these keys signs the webhooks.
    _published_keys: tuple[int, ...] = (0, 1)

    def account(self) -> dict[str, Any]:
        paths = {"keys_url": KEYS_PATH, "history_url": HISTORY_PATH, "storage_url": STORAGE_PATH}
        return super().account() | {name: self.url + path for name, path in paths.items()}

    def rotate_keys(self, keep_old: bool = True) -> None:
        """Sign with a new key from now on."""
        current = self._published_keys[-1]
        self._published_keys = (current, current + 1) if keep_old else (current + 1,)

    def routes(self) -> list[web.RouteDef]:
        return [
            self.route("GET", KEYS_PATH, self._keys, "keys", public=True),
            self.route("GET", HISTORY_PATH, self._history, "list"),
            self.route("POST", STORAGE_PATH, self._storage_token, "keys"),
            self.route("POST", "/files/upload", self._upload, "upload", public=True),
            self.route("GET", REQUEST + "/status", self._status, "read"),
            self.route("GET", REQUEST + "/status/stream", self._status_stream, "stream"),
            self.route("GET", REQUEST, self._result, "result"),
            self.route("PUT", REQUEST + "/cancel", self._cancel, "cancel"),
            # This route matches every longer path too, so a read that keeps the sub-path gets 405.
            self.route("POST", APP + "{path:(?:/.*)?}", self._create, "create"),
        ]

    def authorized(self, request: web.Request) -> bool:
        return request.headers.get("Authorization") == f"Key {self.api_key}"

    def refuse(self, refusal: Refusal) -> web.Response:
        if refusal.status == 429:
            return json_response({"request_id": None, "error": refusal.detail}, 429)
        return json_response({"detail": refusal.detail}, 403 if refusal.status == 402 else refusal.status)

    def sign(self, message: Message, timestamp: int, secret: str) -> dict[str, str]:
        signed = f"{message.job_id}\n{self.user_id}\n{timestamp}\n{hashlib.sha256(message.body).hexdigest()}"
        return {
            "X-Fal-Webhook-Request-Id": message.job_id,
            "X-Fal-Webhook-User-Id": self.user_id,
            "X-Fal-Webhook-Timestamp": str(timestamp),
            "X-Fal-Webhook-Signature": _key(secret, self._published_keys[-1]).sign(signed.encode()).hex(),
        }

    def view(self, job: Request, status: str) -> dict[str, object]:
        url = f"{self.url}/{job.app}/requests/{job.id}"
        urls = {"response_url": url, "status_url": f"{url}/status", "cancel_url": f"{url}/cancel"}
        view: dict[str, object] = {"status": self.word(status), "request_id": job.id, "logs": None, "metrics": {}}
        view |= dict.fromkeys(urls) if self.faults.null_urls else urls
        if status == "starting":
            view["queue_position"] = 0
        if status in self.ends:
            view["metrics"] = metrics = {"inference_time": job.seconds_run, **job.script.metrics}
            metrics.pop("billable_units", None)  # Only the result's header shows them.
        if (failure := FAILURES.get(status)) and (failure.status >= 500 or self.faults.status_has_error):
            view |= {"error": failure.error, "error_type": failure.type}
        return view

    def webhook_body(self, job: Request, status: str) -> dict[str, object]:
        body: dict[str, object] = {"request_id": job.id, "gateway_request_id": job.id, "payload": None}
        if failure := FAILURES.get(status):
            error = f"Invalid status code: {failure.status}"
            return body | {"status": "ERROR", "error": error, "payload": failure.body}
        if status != "succeeded":
            return body | {"status": self.word(status)}
        if self.faults.null_payload or job.script.shape == "raw":
            return body | {"status": "OK", "payload_error": "Response payload is not JSON serializable."}
        return body | {"status": "OK", "payload": self.output(job, status)}

    def output(self, job: Request, status: str) -> object:
        if job.script.output is not msgspec.UNSET:
            return job.script.output
        if job.script.tokens or job.script.shape not in (None, "list", "data_uri"):
            return {"output": super().output(job, status)}
        inline = job.script.shape == "data_uri" or job.input.get("sync_mode") is True
        images = [
            {"url": as_data_uri(file) if inline else self.file_url(job, index), "content_type": file.content_type}
            | {"file_name": job.file_name(index), "file_size": file.size}
            for index, file in enumerate(job.files(status))
        ]
        return {"images": images, "seed": 42}

    async def _create(self, request: web.Request) -> web.Response:
        input = await read_object(request)
        app = request.match_info["app"]
        model = (app + request.match_info["path"]).rstrip("/")
        job = Request(app=app, model=model, input=input, script=script_of(input))
        job.webhook = request.query.get("fal_webhook")
        return json_response(self.view(await self.desk.create(job), "starting") | job.script.extra)

    async def _status(self, request: web.Request) -> web.Response:
        if (job := self._find(request)) is None:
            return json_response({"status": "NOT_FOUND"}, 404)
        view = self.show(self.desk.read(job))
        if request.query.get("logs", "").lower() in ("1", "true") and job.status != "starting":
            line = {"level": "INFO", "source": "user", "timestamp": job.started_at or job.created_at}
            view["logs"] = [{"message": message, **line} for message in job.logs.splitlines()]
        return json_response(view, 200 if job.ended else 202)

    async def _status_stream(self, request: web.Request) -> web.StreamResponse:
        self.desk.admit("stream")
        if (job := self._find(request)) is None:
            raise Refusal(404)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        with suppress(ConnectionError):
            await response.prepare(request)
            while True:
                status, has_ended = job.status, job.ended
                await response.write(b"data: " + msgspec.json.encode(self.show(job)) + b"\n\n")
                if has_ended:
                    break
                if job.status == status:
                    await self.lifecycle.changed(job)
        return response

    async def _result(self, request: web.Request) -> web.Response:
        job = self._find(request)
        if job is None or self.desk.read(job, "result").data_removed:
            raise Refusal(404)
        if not job.ended:
            raise Refusal(400, "Request is still in progress")
        if failure := FAILURES.get(job.status):
            response = json_response(failure.body, failure.status)
            if failure.status != 422:
                response.headers["X-Fal-Error-Type"] = failure.type
            return response
        if job.script.shape == "raw":
            response = web.Response(body=job.file(0).read(), content_type=job.file(0).content_type)
        else:
            response = json_response(self.output(job, job.status))
        response.headers["X-Fal-Billable-Units"] = str(job.script.metrics.get("billable_units", job.file_count or 1))
        return response

    async def download(self, request: web.Request) -> web.StreamResponse:
        if self.faults.private_files and not _has_storage_token(request):
            raise Refusal(403 if self.faults.private_files == "forbid" else 404, "The file is private.")
        return await super().download(request)

    async def _storage_token(self, request: web.Request) -> web.Response:
        self.desk.admit("keys")
        if request.query.get("storage_type") != "fal-cdn-v3":
            raise Refusal(400, "Invalid storage type")
        token = {"token": STORAGE_TOKEN, "token_type": "Bearer", "base_url": self.url}
        return json_response(token | {"expires_at": datetime.now(UTC) + timedelta(days=30)})

    async def _upload(self, request: web.Request) -> web.Response:
        if not _has_storage_token(request):
            raise Refusal(401)
        file = Blob(request.headers.get("X-Fal-File-Name", "file"), await request.read(), request.content_type)
        self.desk.admit("upload")
        url = f"{self.url}/files/uploads/{len(self.uploads)}_{file.name}"
        self.uploads[url] = file
        return json_response({"access_url": url})

    async def _cancel(self, request: web.Request) -> web.Response:
        if (job := self._find(request)) is None:
            return json_response({"status": "NOT_FOUND"}, 404)
        if not await self.desk.cancel(job):
            return json_response({"status": "ALREADY_COMPLETED"}, 400)
        if job.started_at or self.faults.queued_cancel_is_requested:
            return json_response({"status": "CANCELLATION_REQUESTED"}, 202)
        return json_response({"status": "OK"})

    def _find(self, request: web.Request) -> Request | None:
        job = self.jobs.get(request.match_info["id"])
        return job if job and job.app == request.match_info["app"] else None

    async def _keys(self, request: web.Request) -> web.Response:
        self.desk.admit("keys")
        if self.faults.keys_down:
            raise Refusal(503)
        keys = []
        for number in self._published_keys:
            x = base64.urlsafe_b64encode(_key(self.webhook_secret, number).public_key().public_bytes_raw()).decode()
            keys.append({"kty": "OKP", "crv": "Ed25519", "x": x if self.faults.padded_keys else x.rstrip("=")})
        return json_response({"keys": keys})

    async def _history(self, request: web.Request) -> web.Response:
        query = request.query
        if "endpoint_id" not in query:
            raise invalid("endpoint_id", "endpoint_id: Required")
        start, end = (moment_of(query, name) if name in query else None for name in ("start", "end"))
        jobs = [
            job
            for job in self.desk.listed()
            if job.model == query["endpoint_id"]
            and (job.ended or self.faults.list_has_unfinished)
            and (start is None or start <= job.created_at)
            and (end is None or job.created_at < end)
        ]
        # The cursor counts from the oldest, so new requests do not shift the pages.
        stop = whole_number(request, "cursor", len(jobs), 2**31, least=0)
        first = max(0, stop - whole_number(request, "limit", 50, 100))
        items = [self._history_item(job, query.get("expand") == "payloads") for job in reversed(jobs[first:stop])]
        return json_response({"items": items, "next_cursor": str(first) if first else None, "has_more": first > 0})

    def _history_item(self, job: Request, with_payloads: bool) -> dict[str, object]:
        failure = FAILURES.get(job.status)
        item: dict[str, object] = {
            "request_id": job.id,
            "endpoint_id": job.model,
            "sent_at": job.created_at,
            "started_at": job.started_at,
            "ended_at": job.completed_at,
            "status_code": (failure.status if failure else 200) if job.ended else None,
            "duration": job.seconds_run if job.ended else None,
        }
        if with_payloads:
            item["json_input"] = job.input if self.faults.list_has_input else None
            item["json_output"] = self.output(job, job.status) if job.status == "succeeded" else None
        return item


def _has_storage_token(request: web.Request) -> bool:
    return request.headers.get("Authorization") == f"Bearer {STORAGE_TOKEN}"


def _key(secret: str, number: int) -> Ed25519PrivateKey:
    return Ed25519PrivateKey.from_private_bytes(hashlib.sha256(f"{secret}/{number}".encode()).digest())
