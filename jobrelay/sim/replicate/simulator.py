"""Replicate's routes."""

import hashlib
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Any

from aiohttp import web

from jobrelay.sim.job import OPEN
from jobrelay.sim.refusal import Refusal, read_form
from jobrelay.sim.replicate import models, parsing, views
from jobrelay.sim.replicate.listing import list_page
from jobrelay.sim.replicate.prediction import TERMINAL, Prediction
from jobrelay.sim.replicate.problems import problem
from jobrelay.sim.replicate.stream import stream
from jobrelay.sim.server import json_response
from jobrelay.sim.simulator import Simulator
from jobrelay.sim.traits import Traits

VERSION = f"/v1/models/{{owner}}/{{name}}/versions/{{version:{parsing.VERSION_ID}}}"
COLLECTION = "/v1/{collection:predictions|trainings}"


class ReplicateSim(Simulator[Prediction]):
    kind = "replicate"
    model = "acme/painter"
    base_path = "/v1"
    ends = TERMINAL
    traits = Traits(
        has_webhooks=True,
        signs_webhooks=True,
        progress_webhooks=True,
        can_cancel=True,
        lost_create_found_by=("webhook", "input"),
    )

    @property
    def predictions(self) -> dict[str, Prediction]:
        return self.jobs

    @cached_property
    def _collections(self) -> defaultdict[str, list[Prediction]]:
        """Each list's jobs, oldest first. They are kept so that a page's cost does not grow with the account."""
        return defaultdict(list)

    @cached_property
    def own_models(self) -> models.Models:
        def trained(model: str) -> list[str]:
            return [_version_of(it) for it in self.jobs.values() if (it.destination, it.status) == (model, "succeeded")]

        return models.Models(trained)

    def account(self) -> dict[str, Any]:
        return super().account() | {"webhook_secret": self.webhook_secret}

    def routes(self) -> list[web.RouteDef]:
        return [
            self.route("POST", "/v1/predictions", self._create, "create"),
            self.route("POST", "/v1/{route:models|deployments}/{owner}/{name}/predictions", self._create, "create"),
            self.route("POST", VERSION + "/trainings", self._train, "create"),
            self.route("POST", "/v1/files", self._upload, "upload"),
            self.route("GET", COLLECTION, self._list, "list"),
            self.route("GET", COLLECTION + "/{id}", self._read, "read"),
            self.route("POST", COLLECTION + "/{id}/cancel", self._cancel, "cancel"),
            self.route("GET", "/v1/streams/{id}", self._stream, "stream", public=True),
            self.route("GET", VERSION, self._version),
            self.route("DELETE", VERSION, self.own_models.delete_version),
            self.route("POST", "/v1/models", self.own_models.create),
            self.route("DELETE", "/v1/models/{owner}/{name}", self.own_models.delete),
            self.route("GET", "/v1/models/{owner}/{name}/versions", self.own_models.list_versions),
            self.route("GET", "/v1/hardware", models.hardware),
            self.route("GET", "/v1/models/{owner}/{name}", self._model),
            self.route("GET", "/v1/deployments/{owner}/{name}", self._deployment),
            self.route("GET", "/v1/account", _account),
            self.route("GET", "/v1/webhooks/default/secret", self._secret),
            self.route("*", "/v1/{unknown:.*}", _not_found),
        ]

    def authorized(self, request: web.Request) -> bool:
        return super().authorized(request) or request.headers.get("Authorization") == f"Token {self.api_key}"

    def refuse(self, refusal: Refusal) -> web.Response:
        return problem(refusal, wait_in_body=not self.faults.retry_after_header)

    def view(self, job: Prediction, status: str, with_webhook: bool | None = None) -> dict[str, object]:
        view = views.created(job, self.url, self.faults.echo_webhook if with_webhook is None else with_webhook)
        if self.faults.altered_input:
            view["input"] = views.altered(job.input)
        return view | views.run(job, status, self.output(job, status))

    def output(self, job: Prediction, status: str) -> object:
        if job.destination and status == "succeeded" and not job.script.names_output:
            return {"version": f"{job.destination}:{_version_of(job)}", "weights": self.file_url(job, 0)}
        return super().output(job, status)

    async def _create(self, request: web.Request) -> web.Response:
        prediction = parsing.parse_prediction(await request.read(), request)
        wait_seconds = parsing.parse_wait(request.headers.get("Prefer"))
        await self.desk.create(prediction)
        if not wait_seconds:
            return self._created(prediction, prediction.script.immediate)
        await self.lifecycle.wait(prediction, wait_seconds)
        response = self._created(prediction, may_show_end=True)
        response.headers["Preference-Applied"] = f"wait={wait_seconds}"
        return response

    async def _upload(self, request: web.Request) -> web.Response:
        file, _ = await read_form(request, "content")
        self.desk.admit("upload")
        id, now = f"file{len(self.uploads)}", datetime.now(UTC)
        url = f"{self.base_url}/files/{id}"
        self.uploads[url] = file
        about = {"name": file.name, "content_type": file.content_type, "size": file.size, "metadata": {}}
        sums = {"etag": file.sha256(), "checksums": {"sha256": file.sha256()}}
        times = {"created_at": now, "expires_at": now + timedelta(days=1)}
        return json_response({"id": id, **about, **sums, **times, "urls": {"get": url}}, 201)

    async def _train(self, request: web.Request) -> web.Response:
        training = parsing.parse_training(await request.read(), request.match_info)
        if training.destination in self.faults.missing_models:
            raise Refusal(404, "The specified training destination does not exist")
        return self._created(await self.desk.create(training), training.script.immediate)

    def _created(self, job: Prediction, may_show_end: bool) -> web.Response:
        # When `Prefer: wait` runs out, the reply says `starting`, even if the model is running.
        if may_show_end and job.status not in OPEN:
            return json_response(self.show(job), 201)
        return json_response(views.created(job, self.url, self.faults.echo_webhook), 201)

    async def _read(self, request: web.Request) -> web.Response:
        return json_response(self.show(self.desk.read(self._find(request))))

    async def _cancel(self, request: web.Request) -> web.Response:
        return json_response(self.show(await self.desk.cancel_or_refuse(self._find(request))))

    async def _list(self, request: web.Request) -> web.Response:
        newest = self.desk.listed_until()
        for id, _ in self.bills[sum(map(len, self._collections.values())) :]:
            self._collections[self.jobs[id].collection].append(self.jobs[id])
        jobs = self._collections[request.match_info["collection"]]
        return json_response(list_page(jobs, newest, request.query, self.url + request.path, self._list_item))

    def _list_item(self, job: Prediction) -> dict[str, object]:
        view = self.view(job, job.status, self.faults.list_has_webhook)
        if not self.faults.list_has_input:
            del view["input"]
        return view

    def _find(self, request: web.Request) -> Prediction:
        job = self.desk.find(request.match_info["id"])
        if job.collection != request.match_info["collection"]:
            raise Refusal(404)
        return job

    async def _stream(self, request: web.Request) -> web.StreamResponse:
        self.desk.admit("stream")
        return await stream(request, self.desk.find(request.match_info["id"]), self.lifecycle)

    def _named(self, request: web.Request) -> dict[str, str]:
        owner, name = request.match_info["owner"], request.match_info["name"]
        if f"{owner}/{name}" in self.faults.missing_models:
            raise Refusal(404)
        return {"owner": owner, "name": name}

    async def _model(self, request: web.Request) -> web.Response:
        return json_response(models.model_view(**self._named(request), url=self.url))

    async def _deployment(self, request: web.Request) -> web.Response:
        return json_response({**self._named(request), "current_release": None})

    async def _version(self, request: web.Request) -> web.Response:
        route = request.match_info
        self._named(request)
        output: dict[str, object] = {"type": "array", "items": {"type": "string"}, "title": "Output"}
        if self.faults.iterator_versions:
            output["x-cog-array-type"] = "iterator"
        schema = {"components": {"schemas": {"Input": {"type": "object", "title": "Input"}, "Output": output}}}
        return json_response(models.version_view(route["version"], schema))

    async def _secret(self, request: web.Request) -> web.Response:
        return json_response({"key": self.webhook_secret})


def _version_of(training: Prediction) -> str:
    return hashlib.sha256(training.id.encode()).hexdigest()


async def _account(request: web.Request) -> web.Response:
    return json_response({"type": "user", "username": "simulated", "name": "Simulated account"})


async def _not_found(request: web.Request) -> web.Response:
    raise Refusal(404)
