"""Reading, listing and canceling predictions and trainings."""

from datetime import UTC, datetime
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from jobrelay.api.facade.protocol import label_header, page, tenant_of
from jobrelay.api.facade.views import ROOT
from jobrelay.api.http import Text, answer, while_allowed
from jobrelay.schemas.errors import Refusal

router = APIRouter(prefix=ROOT, include_in_schema=False)

CANCEL_SECONDS = 5


def _is_training(request: Request) -> bool:
    return bool(request.scope["path"].startswith(f"{ROOT}/trainings"))


def _zoned(moment: datetime | None) -> datetime | None:
    if moment and not 1970 <= moment.year < 9999:
        raise Refusal(422, "invalid_request", "created_after and created_before take the years from 1970 to 9998.")
    return moment and moment.replace(tzinfo=moment.tzinfo or UTC)


@router.get("/predictions")
@router.get("/trainings")
async def list_predictions(
    request: Request,
    created_after: datetime | None = None,
    created_before: datetime | None = None,
    source: Annotated[str | None, Query(pattern="^web$")] = None,
    cursor: Text = None,
) -> Response:
    services, caller = await tenant_of(request)
    if source:  # This filter asks for runs from Replicate's website, and no job is one.
        return page(request, [], None)
    span = _zoned(created_after), _zoned(created_before)
    owner = caller.tenant, label_header(request, "user")
    views, following = await services.facade.page(owner, span, cursor, trainings=_is_training(request))
    return page(request, [services.predictions.for_key(view, caller.key_id) for view in views], following)


@router.get("/predictions/{prediction_id}")
@router.get("/trainings/{prediction_id}")
async def get_prediction(request: Request, prediction_id: str) -> Response:
    services, caller = await tenant_of(request)
    job = await services.facade.find(caller, prediction_id, is_training=_is_training(request))
    adapter = services.adapters.get(job.row.provider)
    if adapter and not adapter.traits.has_live:  # Otherwise this request reads the status itself.
        services.waiter.awaited.note([job.row.job_id])
    view = await while_allowed(request, services.facade.current(job, prediction_id))
    return answer(services.predictions.for_key(view, caller.key_id))


@router.post("/predictions/{prediction_id}/cancel")
@router.post("/trainings/{prediction_id}/cancel")
async def cancel_prediction(request: Request, prediction_id: str) -> Response:
    """Replicate answers `canceled` at once, so this waits a little for the provider. An ended job is unchanged."""
    services, caller = await tenant_of(request)
    job = await services.facade.find(caller, prediction_id, is_training=_is_training(request))
    job = await services.jobs.settled(await services.jobs.cancel(job, caller), CANCEL_SECONDS)
    view = await while_allowed(request, services.facade.current(job, prediction_id))
    return answer(services.predictions.for_key(view, caller.key_id))
