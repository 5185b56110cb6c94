"""The base of every simulator. A subclass gives routes and payload shapes; a test steers it from the same process."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import Any, ClassVar, Generic, Self
from uuid import uuid4

from aiohttp import web
from aiohttp.typedefs import Handler

from jobrelay.schemas.errors import JobrelayError
from jobrelay.sim import links
from jobrelay.sim.control import control_routes
from jobrelay.sim.desk import Desk
from jobrelay.sim.dice import Dice
from jobrelay.sim.faults import CallKind, Faults
from jobrelay.sim.files import Blob
from jobrelay.sim.gateway import gateway_answer
from jobrelay.sim.job import OUTCOMES, J
from jobrelay.sim.lifecycle import Lifecycle
from jobrelay.sim.odd_values import with_odd_values
from jobrelay.sim.outputs import build_output
from jobrelay.sim.refusal import Refusal
from jobrelay.sim.schedule import Schedule
from jobrelay.sim.sender import Forgery, Message, Sender
from jobrelay.sim.server import HOST, Call, json_response, listening, logged
from jobrelay.sim.signing import WEBHOOK_SECRET, Signer
from jobrelay.sim.traits import Traits
from jobrelay.sim.webhooks import Attempts, Webhooks

API_KEY = "simulated-api-key"


class Simulator(ABC, Generic[J]):
    """Serves on loopback for the length of an `async with` block."""

    kind: ClassVar[str]
    traits: Traits
    model: str
    base_path: ClassVar[str] = ""
    # The provider's words for starting, processing, succeeded, failed and canceled. Any other status shows as it is.
    words: ClassVar[Mapping[str, str]] = {}
    ends: ClassVar[tuple[str, ...]] = OUTCOMES

    def __init__(
        self,
        faults: Faults | None = None,
        seed: int = 0,
        port: int = 0,
        run_seconds: float = 0.05,
        api_key: str = API_KEY,
        webhook_secret: str = WEBHOOK_SECRET,
        webhook_url: str | None = None,
    ) -> None:
        self.api_key = api_key
        self.webhook_secret = webhook_secret
        self.webhook_url = webhook_url
        self.calls: list[Call] = []
        self.uploads: dict[str, Blob] = {}  # Each uploaded file, by the URL or id that stands for it in an input.
        self._port = port
        self._schedule = Schedule()
        self.dice = Dice(faults or Faults(), seed)
        self.sender = Sender(self.dice, self._schedule, self.sign, self.retries, webhook_secret)
        self._webhooks = Webhooks(self)
        self.lifecycle = Lifecycle(self.faults, self._schedule, self._webhooks, self.ends, run_seconds)
        self.desk = Desk(self.dice, self.lifecycle)
        self.jobs = self.desk.jobs
        self.bills = self.desk.bills
        self.injected = self.dice.injected
        self.deliveries = self.sender.deliveries

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self.sender.close)
            stack.push_async_callback(self._schedule.close)
            routes = [*control_routes(self.dice, self.sender, self.jobs), *self._link_routes(), *self.routes()]
            self.url = await stack.enter_async_context(listening(routes, self._port))
            self.base_url = self.url + self.base_path
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._stack.aclose()

    def _link_routes(self) -> list[web.RouteDef]:
        async def presigned(request: web.Request) -> web.StreamResponse:
            links.check_presigned(request, self.desk.find(request.match_info["id"]), int(request.match_info["index"]))
            return await self.download(request)

        async def page(request: web.Request) -> web.Response:
            self.desk.find(request.match_info["id"]).page_fetches += 1
            return web.Response(text="<!doctype html><title>A cited page</title>", content_type="text/html")

        return [
            self.route("GET", links.PLAIN_ROUTE, self.download, "download", public=True),
            self.route("GET", links.NAMED_ROUTE, self.download, "download", public=True),
            self.route("GET", links.PRESIGNED_ROUTE, presigned, "download", public=True),
            self.route("*", links.PAGE_ROUTE, page, public=True),
        ]

    # What a test calls.

    @property
    def faults(self) -> Faults:
        return self.dice.faults

    def account(self) -> dict[str, Any]:
        """The `[providers.NAME]` settings that point jobrelay here."""
        return {"kind": self.kind, "api_key": self.api_key, "base_url": self.base_url, "asset_hosts": [HOST]}

    def job_input(self, script: Mapping[str, object] | None = None) -> dict[str, Any]:
        """An input for `model` that no other job has."""
        return {"prompt": f"a lighthouse {uuid4().hex}", "sim": dict(script or {})}

    def file_sha256s(self, id: str) -> list[str]:
        return self.jobs[id].file_sha256s

    async def start(self, id: str) -> None:
        """Let a job that is held in the queue run. It stays held."""
        await _first(self.lifecycle.start(self.jobs[id]))

    async def step(self, id: str, count: int = 1, webhook: bool = True) -> None:
        """Make a held job produce its next tokens."""
        await self.start(id)
        for _ in range(count):
            await _first(self.lifecycle.step(self.jobs[id], webhook))

    async def finish(self, id: str | None = None, status: str | None = None, webhook: bool = True) -> None:
        """End one job or all held ones, by default as scripted, and wait for the first deliveries."""
        chosen = [job for job in self.jobs.values() if job.script.hold] if id is None else [self.jobs[id]]
        await _first([task for job in chosen for task in self.lifecycle.end(job, status or job.script.status, webhook)])

    async def send_webhook(
        self,
        id: str,
        /,
        status: str | None = None,
        url: str | None = None,
        forgery: Forgery | None = None,
        **fields: object,
    ) -> int | None:
        """Deliver a webhook once, whatever the event filter and the faults say. The job itself does not change."""
        job = self.jobs[id]
        url = url or self._webhooks.address(job)
        if url is None:
            raise JobrelayError(f"Job {id} has no webhook, so send_webhook needs a url.")
        if forgery and not self.traits.signs_webhooks:
            raise JobrelayError(f"{type(self).__name__} does not sign its webhooks, so there is nothing to forge.")
        return await self.sender.attempt(self._webhooks.message(job, url, status or job.status, fields), forgery)

    def expire(self, id: str) -> None:
        """Remove now what the provider keeps only for a while."""
        self.lifecycle.expire(self.jobs[id])

    def webhook_headers(self, body: bytes, timestamp: float | None = None, id: str = "") -> dict[str, str]:
        return self.sender.headers(Message(id, "", "", body), timestamp)

    # What a subclass gives.

    @abstractmethod
    def routes(self) -> list[web.RouteDef]: ...

    @abstractmethod
    def view(self, job: J, status: str) -> dict[str, object]:
        """The body of a status read, as it would be with this status."""

    def webhook_body(self, job: J, status: str) -> dict[str, object] | None:
        return self.view(job, status)

    def authorized(self, request: web.Request) -> bool:
        return request.headers.get("Authorization") == f"Bearer {self.api_key}"

    def refuse(self, refusal: Refusal) -> web.Response:
        return json_response({"detail": refusal.detail}, refusal.status)

    def sign(self, message: Message, timestamp: int, secret: str) -> dict[str, str]:
        """A webhook's headers: by default Standard Webhooks, if the traits say that it signs."""
        return Signer(secret).headers(message.id, message.body, timestamp) if self.traits.signs_webhooks else {}

    def retries(self, answer: int | None, tries: int) -> bool:
        """Whether a terminal webhook is sent again after this answer."""
        return answer is None or answer >= 400

    def statuses_after_end(self, job: J) -> tuple[str, ...]:
        """The statuses of any webhooks that the provider sends after the terminal one."""
        return ()

    async def download(self, request: web.Request) -> web.StreamResponse:
        job = self.desk.find(request.match_info["id"])
        return await self.desk.download(request, job, int(request.match_info["index"]))

    # What a subclass uses.

    def route(
        self, method: str, path: str, handler: Handler, kind: CallKind | None = None, public: bool = False
    ) -> web.RouteDef:
        """A route that checks the key, words refusals and, if it has a kind, shows in `calls`."""

        async def guarded(request: web.Request) -> web.StreamResponse:
            if not public and (answer := gateway_answer(self.dice)) is not None:
                return answer
            try:
                if not public and not self.authorized(request):
                    raise Refusal(401)
                return await handler(request)
            except Refusal as refusal:
                response = self.refuse(refusal)
                if refusal.retry_after is not None and self.faults.retry_after_header:
                    response.headers["Retry-After"] = str(math.ceil(refusal.retry_after))
                return response

        options = {"allow_head": False} if method == "GET" else {}
        return web.route(method, path, logged(self.calls, kind, guarded) if kind else guarded, **options)

    def word(self, status: str) -> str:
        return self.words.get(status, status)

    def show(self, job: J) -> dict[str, object]:
        return with_odd_values(self.view(job, job.status) | job.script.extra, job.script)

    def file_url(self, job: J, index: int, **query: object) -> str:
        return links.file_link(self.url, job, index, query)

    def page_url(self, job: J) -> str:
        """A link that is part of an answer. The job counts every request for it."""
        return links.page_link(self.url, job)

    def output(self, job: J, status: str) -> object:
        """The output in the shape that the script asks for, whole or as far as it has grown."""
        return build_output(job, status, lambda index: self.file_url(job, index), self.page_url(job))


async def _first(attempts: Attempts) -> None:
    if attempts:
        await asyncio.wait(attempts)
