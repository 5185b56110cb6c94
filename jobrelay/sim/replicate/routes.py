"""Replicate's routes, and the check of the token in front of them."""

from aiohttp import web
from aiohttp.typedefs import Handler

from jobrelay.sim.faults import CallKind
from jobrelay.sim.replicate.creates import Creates
from jobrelay.sim.replicate.lookups import Lookups
from jobrelay.sim.replicate.parsing import VERSION_ID
from jobrelay.sim.replicate.problems import Problem, problem
from jobrelay.sim.server import Call, json_response, logged


def replicate_routes(
    creates: Creates, lookups: Lookups, calls: list[Call], api_key: str, webhook_secret: str
) -> list[web.RouteDef]:
    authorizations = (f"Bearer {api_key}", f"Token {api_key}")

    def guarded(handler: Handler) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            if request.headers.get("Authorization") not in authorizations:
                return problem(401).response()
            try:
                return await handler(request)
            except Problem as refusal:
                return refusal.response()

        return handle

    def call(kind: CallKind, handler: Handler) -> Handler:
        return logged(calls, kind, guarded(handler))

    async def secret(request: web.Request) -> web.Response:
        return json_response({"key": webhook_secret})

    create = call("create", creates.create)
    download = logged(calls, "download", lookups.download)
    return [
        web.post("/v1/predictions", create),
        web.post("/v1/{collection:models|deployments}/{owner}/{name}/predictions", create),
        web.get("/v1/predictions", call("list", lookups.page)),
        web.get("/v1/predictions/{id}", call("read", lookups.read)),
        web.post("/v1/predictions/{id}/cancel", call("cancel", lookups.cancel)),
        web.get(f"/v1/models/{{owner}}/{{name}}/versions/{{id:{VERSION_ID}}}", guarded(_version)),
        web.get("/v1/account", guarded(_account)),
        web.get("/v1/webhooks/default/secret", guarded(secret)),
        web.route("*", "/v1/{unknown:.*}", guarded(_not_found)),
        web.get(r"/files/{id}/out-{index:\d{1,6}}.png", download, allow_head=False),
    ]


async def _version(request: web.Request) -> web.Response:
    return json_response(
        {
            "id": request.match_info["id"],
            "created_at": "2025-01-01T00:00:00Z",
            "cog_version": "0.16.0",
            "openapi_schema": {},
        }
    )


async def _account(request: web.Request) -> web.Response:
    return json_response({"type": "user", "username": "simulated", "name": "Simulated account"})


async def _not_found(request: web.Request) -> web.Response:
    raise problem(404)
