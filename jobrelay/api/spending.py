"""Routes for budgets, usage and the export."""

from datetime import date
from typing import Annotated, Literal, get_args

from fastapi import APIRouter, Query, Request, Response

from jobrelay.api.http import (
    Limit,
    PathLabel,
    QueryLabel,
    Tenant,
    Text,
    answer,
    body_of,
    caller_of,
    choices,
    own_tenant,
)
from jobrelay.api.openapi import route_docs
from jobrelay.schemas.usage import Budget, BudgetRequest, Dimension, Removal, Usage
from jobrelay.schemas.views import Export
from jobrelay.service.access import visible_tenant

router = APIRouter(prefix="/v1", tags=["spending"])

_USAGE = route_docs(Usage)
_USAGE["responses"][200]["content"]["text/csv"] = {}


@router.get("/users/{user:path}/budget", **route_docs(Budget))
async def get_budget(request: Request, user: PathLabel, tenant: Tenant = None) -> Response:
    services, caller = await caller_of(request)
    return answer(await services.spending.budget(own_tenant(caller, tenant), user))


@router.put("/users/{user:path}/budget", **route_docs(Budget, body=BudgetRequest))
async def set_budget(request: Request, user: PathLabel, tenant: Tenant = None) -> Response:
    """What the user's jobs have already cost in the period counts against it."""
    services, caller = await caller_of(request)
    tenant = own_tenant(caller, tenant)
    return answer(await services.spending.set_budget(tenant, user, await body_of(request, BudgetRequest), caller))


@router.delete("/users/{user:path}/budget", **route_docs(Removal))
async def remove_budget(request: Request, user: PathLabel, tenant: Tenant = None) -> Response:
    services, caller = await caller_of(request)
    return answer(await services.spending.remove_budget(own_tenant(caller, tenant), user, caller))


@router.get("/usage", **_USAGE)
async def get_usage(
    request: Request,
    by: Annotated[list[str] | None, Query(description=f"Any of {', '.join(get_args(Dimension))}.")] = None,
    since: Annotated[date | None, Query(description="A day in UTC. Default: the first of the month.")] = None,
    until: Annotated[date | None, Query(description="The first day that is left out.")] = None,
    user: QueryLabel = None,
    tenant: Tenant = None,
    format: Literal["json", "csv"] | None = None,
) -> Response:
    """The jobs that ended in these days, their failures, cost and time."""
    services, caller = await caller_of(request)
    dimensions: list[Dimension] = choices("by", by, Dimension)
    usage = await services.spending.report(dimensions, since, until, visible_tenant(caller, tenant), user)
    if format == "csv" or (format is None and "text/csv" in request.headers.get("accept", "")):
        return Response(usage.as_csv(dimensions), media_type="text/csv")
    return answer(usage)


@router.get("/export", **route_docs(Export))
async def export_jobs(request: Request, cursor: Text = None, tenant: Tenant = None, limit: Limit = 1000) -> Response:
    """Ended jobs since the cursor, shadows too. A job comes again if its cost changes or it is erased."""
    services, caller = await caller_of(request)
    return answer(await services.spending.export(visible_tenant(caller, tenant), cursor, limit))
