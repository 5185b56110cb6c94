"""Serves a provider from its file of exchanges. The file has the same name as the provider's preset."""

from collections.abc import Mapping
from dataclasses import dataclass
from string import Template
from typing import Any, ClassVar, NamedTuple
from uuid import uuid4

from aiohttp import web
from aiohttp.typedefs import Handler

from jobrelay.sim.exchanges import keys
from jobrelay.sim.exchanges.book import Book, Exchange, Values, body_of, read_book
from jobrelay.sim.faults import CallKind
from jobrelay.sim.files import Blob, File, as_base64
from jobrelay.sim.job import OUTCOMES, Job
from jobrelay.sim.refusal import Refusal, decode, read_object
from jobrelay.sim.script import UNSCRIPTED, script_of
from jobrelay.sim.server import json_response
from jobrelay.sim.simulator import Simulator


class Received(NamedTuple):
    kind: CallKind
    method: str
    path: str  # With its query.
    body: object


@dataclass(slots=True, kw_only=True, eq=False)
class Task(Job):
    key: str
    book: Book

    @property
    def file_count(self) -> int:
        return 0 if self.book.traits.no_files else 1 if self.book.traits.one_file else self.script.file_count

    def file(self, index: int) -> File:
        if self.book.download and self.book.download.reply:
            return Blob(self.key, Template(self.book.download.reply).substitute(key=self.key).encode(), "text/plain")
        return Job.file(self, index)


class ExchangeSim(Simulator[Task]):
    kind = "http"
    preset: ClassVar[str]
    book: ClassVar[Book]

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.received: list[Received] = []
        self.script = UNSCRIPTED  # For an input that has none, such as one from an SDK that drops unknown fields.
        self.token_server = keys.TokenServer()
        self._by_key: dict[str, str] = {}

    def account(self) -> dict[str, Any]:
        account = super().account() | {"preset": self.preset}
        if self.book.auth == "key":
            return account
        del account["api_key"]
        signer = {"jwt": {"issuer": keys.ISSUER, "key": keys.JWT_SECRET}}
        return account | (signer if self.book.auth == "jwt" else self.token_server.account(self.url))

    def job_input(self, script: Mapping[str, object] | None = None) -> dict[str, Any]:
        return {**body_of(self.book.input, {"key": uuid4().hex}), "sim": dict(script or {})}

    def routes(self) -> list[web.RouteDef]:
        book = self.book
        served: list[tuple[Exchange | None, Handler, CallKind]] = [
            (book.download, self._keyed_download, "download"),
            (book.cancel, self._cancel, "cancel"),
            (book.read, self._read, "read"),
            (book.listing, self._list, "list"),
            (book.create, self._create, "create"),
        ]
        tokens = [web.post(keys.TOKEN_PATH, self.token_server.grant)] if book.auth == "oauth" else []
        return [*tokens, *(self._route(exchange, handler, kind) for exchange, handler, kind in served if exchange)]

    def _route(self, exchange: Exchange, handler: Handler, kind: CallKind) -> web.RouteDef:
        async def noting(request: web.Request) -> web.StreamResponse:
            self.received.append(Received(kind, request.method, request.raw_path, await _body_of(request)))
            return await handler(request)

        method, _, path = exchange.request.partition(" ")
        return self.route(method, self.base_path + path, noting, kind)

    def authorized(self, request: web.Request) -> bool:
        for name, pattern in self.book.headers.items():
            start, is_key, _ = pattern.partition("$token")
            sent = request.headers.get(name, "")
            if not is_key and sent != pattern:
                raise Refusal(400, f"The {name} header must be {pattern}.")
            if is_key and not (sent.startswith(start) and self._is_valid(sent.removeprefix(start))):
                return False
        return True

    def _is_valid(self, token: str) -> bool:
        if self.book.auth == "jwt":
            return keys.is_signed(token)
        return token == self.api_key if self.book.auth == "key" else token in self.token_server.tokens

    def refuse(self, refusal: Refusal) -> web.Response:
        error = self.book.errors.get(str(refusal.status)) or self.book.errors["other"]
        status = error.status or refusal.status
        body = body_of(error.body, {"detail": refusal.detail, "http": status})
        is_hidden = self.book.refuses_with_200 and self.faults.other_error_bodies and status < 500
        return json_response(body, 200 if is_hidden else status)

    def _values(self, job: Task, status: str) -> Values:
        sent = {f"input_{name}": value for name, value in job.input.items()}
        named = {"id": job.id, "key": job.key, "model": job.model, "status": self.word(status), "input": job.input}
        return {**sent, **named, "created_at": job.created_at, "base_url": self.base_url}

    def _link(self, job: Task, index: int) -> str:
        link = Template(self.book.download_link).substitute(key=job.key, index=index, base_url=self.base_url)
        return link or self.file_url(job, index)

    def _job_body(self, job: Task, status: str) -> Any:
        def each_file() -> list[Values]:
            if self.traits.inline_files:
                return [{"base64": as_base64(file)} for file in job.files(status)]
            return [{"file": self._link(job, index)} for index in range(job.file_count)]

        values = {**self._values(job, status), "file": self._link(job, 0)}
        return body_of(self.book.views.get(status) or self.book.views["processing"], values, each_file)

    def _reply(self, text: str, job: Task, status: str) -> dict[str, object]:
        return dict(body_of(text, {**self._values(job, status), "job": self._job_body(job, status)}))

    def view(self, job: Task, status: str) -> dict[str, object]:
        return self._reply(self.book.job_view, job, status)

    def webhook_body(self, job: Task, status: str) -> dict[str, object]:
        return self._reply(self.book.webhook_body, job, status)

    def _task(self, key: str) -> Task:
        return self.desk.find(self._by_key.get(key, ""))

    async def _create(self, request: web.Request) -> web.Response:
        book, key, input = self.book, uuid4().hex, await _body_of(request) or {}
        model = request.match_info.get("model", self.model)
        script = script_of(input) if "sim" in input else self.script
        id = self._by_key[key] = Template(book.id).substitute(key=key, model=model)
        webhook = input.get(book.webhook_field or "")
        task = Task(id=id, key=key, book=book, model=model, input=input, script=script, webhook=webhook)
        await self.desk.create(task)
        return json_response(self._reply(book.create.reply or book.job_view, task, "starting") | script.extra)

    async def _read(self, request: web.Request) -> web.Response:
        field = self.book.id_field
        task = (
            self.desk.find(str((await read_object(request)).get(field)))
            if field
            else self._task(request.match_info["key"])
        )
        if task.data_removed and self.traits.inline_files:
            raise Refusal(404)
        return json_response(self.show(self.desk.read(task)))

    async def _cancel(self, request: web.Request) -> web.Response:
        return json_response(self.show(await self.desk.cancel_or_refuse(self._task(request.match_info["key"]))))

    async def _list(self, request: web.Request) -> web.Response:
        assert self.book.listing
        jobs = [self._job_body(job, job.status) for job in reversed(self.desk.listed()[-100:])]
        return json_response(body_of(self.book.listing.reply, {"jobs": jobs}))

    async def download(self, request: web.Request) -> web.StreamResponse:
        """A public link is on a file host, which does not word its errors as the API does."""
        try:
            return await super().download(request)
        except Refusal as refusal:
            return web.Response(status=refusal.status, text=refusal.detail)

    async def _keyed_download(self, request: web.Request) -> web.StreamResponse:
        task = self._task(request.match_info["key"])
        return await self.desk.download(request, task, int(request.match_info.get("index", 0)))


async def _body_of(request: web.Request) -> dict[str, Any] | None:
    """A form's file is given by its name, and its script is JSON text."""
    if request.content_type != "multipart/form-data":
        return await read_object(request) if request.body_exists else None
    form = {name: it.filename if isinstance(it, web.FileField) else it for name, it in (await request.post()).items()}
    return {name: decode(str(it), dict[str, Any], name) if name == "sim" else it for name, it in form.items()}


def simulator_of(preset: str) -> type[ExchangeSim]:
    book = read_book(preset)
    fields = {name: getattr(book, name) for name in ("model", "base_path", "traits", "words")}
    ends = (*OUTCOMES, *(status for status in book.views if status not in ("starting", "processing", *OUTCOMES)))
    return type(f"{preset.title()}Sim", (ExchangeSim,), {**fields, "preset": preset, "book": book, "ends": ends})
