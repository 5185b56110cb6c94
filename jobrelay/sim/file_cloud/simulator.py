"""The file cloud's routes."""

import hmac
import time
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import msgspec
from aiohttp import web

from jobrelay.sim.downloads import serve_file
from jobrelay.sim.file_cloud import bodies
from jobrelay.sim.file_cloud.drive import SAMPLE, Change, Drive, Record, new_id
from jobrelay.sim.file_cloud.transformation import Transformation
from jobrelay.sim.refusal import Refusal, convert, decode, read_form, read_object
from jobrelay.sim.script import script_of
from jobrelay.sim.sender import Message
from jobrelay.sim.server import json_response
from jobrelay.sim.simulator import Simulator
from jobrelay.sim.traits import Traits

OPENAPI_PATH = Path(__file__).with_name("openapi.json")
ITEM = "/v1/items/{id}"
TRANSFORMATION = "/v1/transformations/{id}"

R = TypeVar("R", bound=Record)


class FileCloudSim(Simulator[Transformation]):
    kind = "http"
    model = "transform"
    base_path = "/v1"
    words: ClassVar = {"starting": "queued", "processing": "running"}
    traits = Traits(
        has_webhooks=True,
        signs_webhooks=True,
        account_webhooks=True,
        can_cancel=True,
        keyed_files=True,
        one_file=True,
        fixed_output=True,
        lost_create_found_by=("webhook", "reference"),
    )

    @cached_property
    def drive(self) -> Drive:
        return Drive(self._announce)

    def account(self) -> dict[str, Any]:
        return super().account() | {"webhook_secret": self.webhook_secret}

    def job_input(self, script: Mapping[str, object] | None = None) -> dict[str, Any]:
        input = super().job_input(script)
        options = {"caption": input.pop("prompt")}
        return {"item_id": SAMPLE, "version": 1, "operation": "thumbnail", "options": options, **input}

    def routes(self) -> list[web.RouteDef]:
        return [
            self.route("GET", "/v1/openapi.json", _document, public=True),
            self.route("POST", "/v1/folders", self._create_folder, "create"),
            self.route("POST", "/v1/uploads", self._upload, "create"),
            self.route("GET", ITEM, self._read_item, "read"),
            self.route("PATCH", ITEM, self._update, "create"),
            self.route("DELETE", ITEM, self._trash, "create"),
            self.route("POST", ITEM + "/move", self._move, "create"),
            self.route("POST", ITEM + "/shares", self._share, "create"),
            self.route("GET", ITEM + "/shares", self._shares, "list"),
            self.route("GET", ITEM + "/children", self._children, "list"),
            self.route("GET", ITEM + "/history", self._history, "list"),
            self.route("GET", ITEM + r"/versions/{version:\d{1,9}}/content", self._content, "download"),
            self.route("GET", "/s/{id}", self._shared_content, "download", public=True),
            self.route("POST", "/v1/transformations", self._transform, "create"),
            self.route("GET", "/v1/transformations", self._transformations, "list"),
            self.route("GET", TRANSFORMATION, self._read, "read"),
            self.route("POST", TRANSFORMATION + "/cancel", self._cancel, "cancel"),
            self.route("GET", TRANSFORMATION + "/output", self._output, "download"),
        ]

    async def download(self, request: web.Request) -> web.StreamResponse:
        """Only a shared file can be downloaded without the key."""
        raise Refusal(404)

    def sign(self, message: Message, timestamp: int, secret: str) -> dict[str, str]:
        signature = hmac.digest(secret.encode(), f"{timestamp}.".encode() + message.body, "sha256").hex()
        return {"X-Cloud-Delivery": message.id, "X-Cloud-Timestamp": str(timestamp), "X-Cloud-Signature": signature}

    def view(self, job: Transformation, status: str) -> dict[str, object]:
        output_url = f"{self.base_url}/transformations/{job.id}/output" if status == "succeeded" else None
        return job.view(self.word(status), output_url)

    def webhook_body(self, job: Transformation, status: str) -> dict[str, object]:
        return _event(f"transformation.{self.word(status)}", self.view(job, status))

    def _announce(self, change: Change) -> None:
        if self.webhook_url:
            type = f"item.{change.action}"
            body = msgspec.json.encode(_event(type, change))
            message = Message(change.item_id, type, self.webhook_url, body, terminal=True)
            self.sender.dispatch(message, self.dice.occasion(f"{type}/{change.item['name']}".encode()))

    async def _create_folder(self, request: web.Request) -> web.Response:
        body = decode(await request.read(), bodies.NewFolder)
        async with self.desk.writing(body):
            folder = self.drive.create_folder(body).view()
        return self._reply(folder, 201)

    async def _upload(self, request: web.Request) -> web.Response:
        file, fields = await read_form(request, "file")
        body, drive = convert(fields, bodies.Upload, "body"), self.drive
        async with self.desk.writing((body, file.sha256())):
            if body.item_id:
                item = drive.add_version(file, drive.writable(body.item_id, "file"), "uploaded", body.client_ref)
            else:
                folder = drive.writable(body.parent_id, "folder")
                item = drive.add_file(file, body.name or file.name, folder.id, "uploaded", body.client_ref)
            view = item.view()
        return self._reply(view, 201)

    async def _update(self, request: web.Request) -> web.Response:
        body = decode(await request.read(), bodies.Update)
        async with self.desk.writing(body):
            item = self.drive.update(request.match_info["id"], body).view()
        return self._reply(item)

    async def _move(self, request: web.Request) -> web.Response:
        body = decode(await request.read(), bodies.Move)
        async with self.desk.writing(body):
            item = self.drive.move(request.match_info["id"], body).view()
        return self._reply(item)

    async def _trash(self, request: web.Request) -> web.Response:
        body = convert(dict(request.query), bodies.Write, "query")
        async with self.desk.writing(body):
            self.drive.trash(request.match_info["id"], body.client_ref)
        return web.Response(status=204)

    async def _share(self, request: web.Request) -> web.Response:
        body = decode(await request.read(), bodies.NewShare)
        async with self.desk.writing(body):
            share = self.drive.share(request.match_info["id"], body, self.url)
        return self._reply(msgspec.to_builtins(share), 201)

    async def _read_item(self, request: web.Request) -> web.Response:
        self.desk.admit("read")
        return self._reply(self.drive.find(request.match_info["id"]).view())

    async def _children(self, request: web.Request) -> web.Response:
        id = self.drive.find(request.match_info["id"]).id
        children = (item for item in self.drive.items.values() if item.parent_id == id and not item.trashed)
        return json_response({"items": [item.view() for item in self._listed(request, children)]})

    async def _shares(self, request: web.Request) -> web.Response:
        id = self.drive.find(request.match_info["id"]).id
        return json_response(
            {"shares": self._listed(request, (s for s in self.drive.shares.values() if s.item_id == id))}
        )

    async def _history(self, request: web.Request) -> web.Response:
        id = self.drive.find(request.match_info["id"]).id
        return json_response({"changes": self._listed(request, (c for c in self.drive.history if c.item_id == id))})

    async def _content(self, request: web.Request) -> web.StreamResponse:
        return await self._serve(request, request.match_info["id"], int(request.match_info["version"]))

    async def _shared_content(self, request: web.Request) -> web.StreamResponse:
        share = self.drive.shares.get(request.match_info["id"])
        if share is None or self.drive.items[share.item_id].trashed:
            raise Refusal(404)
        return await self._serve(request, share.item_id, share.version)

    async def _serve(self, request: web.Request, id: str, version: int) -> web.StreamResponse:
        file = self.drive.find(id).version(version)
        return await serve_file(request, file, self.dice, self.dice.occasion(file.name.encode()))

    async def _transform(self, request: web.Request) -> web.Response:
        input = await read_object(request)
        body = convert(input, bodies.NewTransformation, "body")
        self.drive.writable(body.item_id, "file").version(body.version)
        job = Transformation(model=self.model, input=input, script=script_of(input), body=body, drive=self.drive)
        job.webhook = body.webhook_url
        await self.desk.create(job)
        return self._reply(self.view(job, job.status if job.script.immediate else "starting") | job.script.extra, 202)

    async def _transformations(self, request: web.Request) -> web.Response:
        jobs = [job for job in self.desk.listed() if request.query.get("client_ref") in (None, job.client_ref)]
        return json_response({"transformations": [self.show(job) for job in jobs]})

    async def _read(self, request: web.Request) -> web.Response:
        return self._reply(self.show(self.desk.read(self.desk.find(request.match_info["id"]))))

    async def _cancel(self, request: web.Request) -> web.Response:
        return self._reply(self.show(await self.desk.cancel_or_refuse(self.desk.find(request.match_info["id"]))))

    async def _output(self, request: web.Request) -> web.StreamResponse:
        job = self.desk.find(request.match_info["id"])
        if job.result is None:
            raise Refusal(404, "The transformation has no output.")
        return await self.desk.download(request, job, 0)

    def _listed(self, request: web.Request, records: Iterable[R]) -> list[R]:
        newest = self.desk.listed_until()
        wanted = request.query.get("client_ref")
        return [record for record in records if record.created_at <= newest and wanted in (None, record.client_ref)]

    def _reply(self, body: dict[str, object], status: int = 200) -> web.Response:
        return json_response(body | {"created_at": 0} if self.faults.broken_replies else body, status)


def _event(type: str, data: object) -> dict[str, object]:
    return {"id": new_id("evt"), "type": type, "sent_at": int(time.time()), "data": data}


async def _document(request: web.Request) -> web.Response:
    return web.Response(body=OPENAPI_PATH.read_bytes(), content_type="application/json")
