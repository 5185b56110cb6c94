"""Routes for groups."""

from fastapi import APIRouter, Request, Response

from jobrelay.api.http import (
    PathLabel,
    Tenant,
    answer,
    body_of,
    caller_of,
    own_tenant,
    viewer_of,
    wait_seconds_of,
    while_allowed,
)
from jobrelay.api.openapi import header, route_docs
from jobrelay.schemas.groups import CloseRequest, Group
from jobrelay.service.services import Services

router = APIRouter(prefix="/v1", tags=["groups"])

_PREFER = header("Prefer", "`wait=N` holds the answer until the group ends, for up to N seconds (300 at most).")


async def _group(services: Services, request: Request, tenant: str, name: str) -> Group:
    return await while_allowed(request, services.groups.get(tenant, name, wait_seconds_of(request)))


@router.get("/groups/{group:path}", **route_docs(Group, headers=(_PREFER,)))
async def get_group(request: Request, group: PathLabel, tenant: Tenant = None) -> Response:
    """Its jobs by state, and their cost so far."""
    services, viewer = await viewer_of(request)
    viewer.require_group(group)
    return answer(viewer.group(await _group(services, request, own_tenant(viewer.caller, tenant), group)))


@router.post("/groups/{group:path}/close", **route_docs(Group, body=CloseRequest, headers=(_PREFER,)))
async def close_group(request: Request, group: PathLabel, tenant: Tenant = None) -> Response:
    """Let no new job join it. It ends, with one event, once its last job has ended."""
    services, caller = await caller_of(request)
    tenant = own_tenant(caller, tenant)
    await services.groups.close(tenant, group, (await body_of(request, CloseRequest)).callback_url, caller)
    return answer(await _group(services, request, tenant, group))


@router.post("/groups/{group:path}/cancel", **route_docs(Group, body=CloseRequest, headers=(_PREFER,)))
async def cancel_group(request: Request, group: PathLabel, tenant: Tenant = None) -> Response:
    """Close it, and ask for a cancel of each of its open jobs."""
    services, caller = await caller_of(request)
    tenant = own_tenant(caller, tenant)
    await services.groups.cancel(tenant, group, (await body_of(request, CloseRequest)).callback_url, caller)
    return answer(await _group(services, request, tenant, group))
