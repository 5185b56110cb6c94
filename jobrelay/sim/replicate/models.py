"""The models that an account makes to train into."""

from collections.abc import Callable
from typing import Any, Literal

import msgspec
from aiohttp import web

from jobrelay.sim.refusal import Refusal, decode, invalid
from jobrelay.sim.server import json_response

HARDWARE = {"cpu": "CPU", "gpu-t4": "Nvidia T4 GPU"}
VERSIONS_A_PAGE = 2  # Replicate's pages are longer. With this, a few trainings show the paging.
NAME_TAKEN = "A model with that name and owner already exists."


class NewModel(msgspec.Struct):
    owner: str
    name: str
    visibility: Literal["public", "private"]
    hardware: str
    description: str | None = None


def model_view(owner: str, name: str, url: str) -> dict[str, Any]:
    unset = ("github_url", "paper_url", "license_url", "cover_image_url", "default_example", "latest_version")
    about = {"url": url, "description": "A simulated model", "visibility": "public", "run_count": 1}
    return {"owner": owner, "name": name, **about, **dict.fromkeys(unset)}


def version_view(version: str, schema: dict[str, Any]) -> dict[str, Any]:
    return {"id": version, "created_at": "2025-01-01T00:00:00Z", "cog_version": "0.16.0", "openapi_schema": schema}


class Models:
    """`trained` gives the versions that trainings have added to a model, oldest first."""

    def __init__(self, trained: Callable[[str], list[str]]) -> None:
        self.names: set[str] = set()
        self._trained = trained
        self._deleted_versions: set[str] = set()

    def versions(self, model: str) -> list[str]:
        return [it for it in reversed(self._trained(model)) if it not in self._deleted_versions]

    async def create(self, request: web.Request) -> web.Response:
        model = decode(await request.read(), NewModel)
        if model.hardware not in HARDWARE:
            raise invalid("hardware", f"hardware: Must be one of {', '.join(HARDWARE)}")
        if f"{model.owner}/{model.name}" in self.names:
            return json_response({"status": 409, "detail": NAME_TAKEN, "errors": [{"detail": NAME_TAKEN}]}, 409)
        self.names.add(f"{model.owner}/{model.name}")
        view = model_view(model.owner, model.name, str(request.url.origin()))
        return json_response(view | {"visibility": model.visibility, "description": model.description}, 201)

    async def list_versions(self, request: web.Request) -> web.Response:
        versions = self.versions(_name(request))
        start = versions.index(cursor) if (cursor := request.query.get("cursor", "")) in versions else 0
        page, rest = versions[start:][:VERSIONS_A_PAGE], versions[start + VERSIONS_A_PAGE :]
        following = str(request.url.with_query(cursor=rest[0])) if rest else None
        return json_response({"next": following, "previous": None, "results": [version_view(it, {}) for it in page]})

    async def delete_version(self, request: web.Request) -> web.Response:
        if request.match_info["version"] not in self.versions(_name(request)):
            raise Refusal(404)
        self._deleted_versions.add(request.match_info["version"])
        return web.Response(status=202)

    async def delete(self, request: web.Request) -> web.Response:
        if _name(request) not in self.names:
            raise Refusal(404)
        if self.versions(_name(request)):
            raise Refusal(409, "A model that has versions cannot be deleted.")
        self.names.remove(_name(request))
        return web.Response(status=204)


async def hardware(request: web.Request) -> web.Response:
    return json_response([{"sku": sku, "name": name} for sku, name in HARDWARE.items()])


def _name(request: web.Request) -> str:
    return f"{request.match_info['owner']}/{request.match_info['name']}"
