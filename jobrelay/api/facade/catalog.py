"""What the SDKs read beside predictions: a model, a version, a deployment, the account and its signing secret."""

from typing import Annotated, Any

from fastapi import APIRouter, Path, Request, Response
from msgspec import Raw

from jobrelay.api.facade.protocol import tenant_of
from jobrelay.api.facade.views import ROOT, VERSION_PATTERN
from jobrelay.api.http import answer
from jobrelay.service.access import require_writer
from jobrelay.workers.ownership import refuse_others_models

router = APIRouter(prefix=ROOT, include_in_schema=False)

SLUG_PATTERN = "[A-Za-z0-9][A-Za-z0-9_.-]{0,119}"
Slug = Annotated[str, Path(pattern=f"^{SLUG_PATTERN}$")]
VersionId = Annotated[str, Path(pattern=f"^{VERSION_PATTERN}$")]

# These are the fewest fields that the Python SDK accepts. With a `cog_version` below 0.3.9 it would treat every list as
# an iterator.
_BARE_VERSION = {"created_at": "1970-01-01T00:00:00Z", "cog_version": "0.3.9", "openapi_schema": {}}
_BARE_MODEL = {
    "url": "",
    "visibility": "private",
    "run_count": 0,
    **dict.fromkeys(("description", "github_url", "paper_url", "license_url", "cover_image_url")),
    **dict.fromkeys(("default_example", "latest_version")),
}


async def _description_or(request: Request, name: str, bare: dict[str, Any]) -> Response:
    services, caller = await tenant_of(request)
    if services.facade.route_of(name) is None:
        refuse_others_models(services.settings.facade, caller.tenant, name)
    description = await services.descriptions.describe(caller.tenant, name, request.scope["path"].removeprefix(ROOT))
    return answer(Raw(description) if description else bare)


@router.get("/models/{owner}/{name}")
async def get_model(request: Request, owner: Slug, name: Slug) -> Response:
    return await _description_or(request, f"{owner}/{name}", {"owner": owner, "name": name, **_BARE_MODEL})


@router.get("/models/{owner}/{name}/versions/{version}")
async def get_version(request: Request, owner: Slug, name: Slug, version: VersionId) -> Response:
    return await _description_or(request, f"{owner}/{name}:{version}", {"id": version, **_BARE_VERSION})


@router.get("/deployments/{owner}/{name}")
async def get_deployment(request: Request, owner: Slug, name: Slug) -> Response:
    bare = {"owner": owner, "name": name, "current_release": None}
    return await _description_or(request, f"deployments/{owner}/{name}", bare)


@router.get("/account")
async def get_account(request: Request) -> Response:
    """A trainer takes `username` as the owner of the models that it makes."""
    services, caller = await tenant_of(request)
    username = services.settings.facade.model_prefixes.get(caller.tenant, caller.tenant).partition("/")[0]
    return answer({"type": "organization", "username": username, "name": caller.tenant, "github_url": None})


@router.get("/webhooks/default/secret")
async def get_signing_secret(request: Request) -> Response:
    services, caller = await tenant_of(request)
    require_writer(caller)
    return answer({"key": (await services.callback_secrets.current(caller.tenant)).secret})
