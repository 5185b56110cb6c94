"""Passes on to Replicate the calls that a trainer makes around a training, for a tenant that has a model prefix."""

import asyncio
from typing import Annotated
from urllib.parse import parse_qs, urlencode, urlsplit

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec import Meta, Raw, Struct

from jobrelay.api.facade.catalog import SLUG_PATTERN, Slug, VersionId
from jobrelay.api.facade.protocol import page, services_of, tenant_of
from jobrelay.api.facade.views import ROOT
from jobrelay.api.http import Text, body_of
from jobrelay.net.http import CallFailed, Reply
from jobrelay.schemas.errors import Refusal, Unavailable
from jobrelay.workers.ownership import refuse_others_models

router = APIRouter(prefix=ROOT, include_in_schema=False)

CALL_SECONDS = 20
# Any other refusal is about our account, and the caller would take it to be about its key.
CALLERS_MISTAKES = (400, 403, 404, 409, 422)


class NewModel(Struct, omit_defaults=True):
    """Only these fields are sent on, so Replicate reads the same name as we did."""

    owner: Annotated[str, Meta(pattern=f"^{SLUG_PATTERN}$(?!\\n)")]
    name: Annotated[str, Meta(pattern=f"^{SLUG_PATTERN}$(?!\\n)")]
    visibility: str
    hardware: str
    description: str | None = None
    github_url: str | None = None
    paper_url: str | None = None
    license_url: str | None = None
    cover_image_url: str | None = None


class _Versions(Struct):
    results: list[Raw]
    next: str | None = None


@router.post("/models")
async def create_model(request: Request) -> Response:
    tenant, model = await _trainer(request), await body_of(request, NewModel)
    _require_own(request, tenant, f"{model.owner}/{model.name}")
    return _as_it_came(await _pass_on(request, tenant, body=msgspec.json.encode(model)))


@router.delete("/models/{owner}/{name}")
async def delete_model(request: Request, owner: Slug, name: Slug) -> Response:
    tenant = await _trainer(request)
    _require_own(request, tenant, f"{owner}/{name}")
    return _as_it_came(await _pass_on(request, tenant))


@router.delete("/models/{owner}/{name}/versions/{version}")
async def delete_version(request: Request, owner: Slug, name: Slug, version: VersionId) -> Response:
    return await delete_model(request, owner, name)


@router.get("/models/{owner}/{name}/versions")
async def list_versions(request: Request, owner: Slug, name: Slug, cursor: Text = None) -> Response:
    """Not only of the tenant's own models, since a training names a version of its trainer."""
    tenant = await _trainer(request)
    refuse_others_models(services_of(request).settings.facade, tenant, f"{owner}/{name}")
    reply = await _pass_on(request, tenant, f"?{urlencode({'cursor': cursor})}" if cursor else "")
    if reply.status != 200:
        return _as_it_came(reply)
    try:
        versions = msgspec.json.decode(reply.body, type=_Versions)
    except msgspec.DecodeError as error:
        raise Unavailable("Replicate's list cannot be read", error) from None
    # A client would send our key to Replicate's own link to the next page.
    return page(request, versions.results, parse_qs(urlsplit(versions.next or "").query).get("cursor", [""])[0])


@router.get("/hardware")
async def list_hardware(request: Request) -> Response:
    return _as_it_came(await _pass_on(request, await _trainer(request)))


async def _trainer(request: Request) -> str:
    services, caller = await tenant_of(request)
    if caller.tenant not in services.settings.facade.model_prefixes:
        raise Refusal(
            403, "models_not_allowed", f"To manage models, {caller.tenant} needs one of facade.model_prefixes."
        )
    return caller.tenant


def _require_own(request: Request, tenant: str, model: str) -> None:
    facade = services_of(request).settings.facade
    if facade.tenant_of_model(model) != tenant:
        detail = f"The names of this tenant's models start with {facade.model_prefixes[tenant]}, and {model} does not."
        raise Refusal(403, "models_not_allowed", detail)


async def _pass_on(request: Request, tenant: str, query: str = "", body: bytes | None = None) -> Reply:
    account = next(iter(services_of(request).facade.replicate_accounts(tenant)), None)
    if account is None:
        raise Refusal(403, "models_not_allowed", "This tenant has no Replicate account.")

    async def call() -> Reply:
        reply = await account.adapter.exchange(request.method, request.scope["path"].removeprefix(ROOT) + query, body)
        if 200 <= reply.status < 300 or (reply.status in CALLERS_MISTAKES and reply.body.startswith(b"{")):
            return reply
        # A 402 about one tenant's model must not hold the status reads of every job, so only a 429 does.
        raise account.adapter.failure(reply) if reply.status == 429 else CallFailed(f"It answered {reply.status}.")

    try:
        async with asyncio.timeout(CALL_SECONDS):
            return await account.paced(call)
    except (CallFailed, TimeoutError) as error:
        raise Unavailable("Replicate is failing, or refuses our account", error) from None


def _as_it_came(reply: Reply) -> Response:
    return Response(reply.body, reply.status, media_type="application/json")
