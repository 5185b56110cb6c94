"""The four routes that create."""

import asyncio
import logging
import re
from contextlib import suppress

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec import Raw, Struct

from jobrelay.adapters.replicate import TRAININGS
from jobrelay.api.facade.protocol import tenant_of
from jobrelay.api.facade.services import FacadeServices
from jobrelay.api.facade.views import ROOT, Prediction
from jobrelay.api.http import answer, body_of, wait_seconds_of
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.names import new_id
from jobrelay.schemas.records import JobRecord, WebhookFilter
from jobrelay.schemas.requests import YEAR_SECONDS, JobRequest
from jobrelay.schemas.states import WebhookEvent
from jobrelay.schemas.text import json_text

log = logging.getLogger(__name__)
router = APIRouter(prefix=ROOT, include_in_schema=False)

# One SDK gives up at 60 seconds and creates again. Another allows half a second beyond the wait that it asked for.
WAIT_SECONDS_MAX = 55
ANSWER_SECONDS = 0.25
CANCEL_AFTER_SECONDS_MIN = 5
DEFAULT_EVENTS: tuple[WebhookEvent, ...] = ("output", "completed")

_DURATION = re.compile(r"(?:(\d{1,9})h)?(?:(\d{1,9})m)?(?:(\d{1,9})s?)?", re.ASCII)


class Create(Struct):
    input: Raw
    version: str | None = None
    destination: str | None = None
    webhook: str | None = None
    webhook_events_filter: tuple[WebhookEvent, ...] | None = None
    webhook_completed: str | None = None


@router.post("/predictions")
async def create_by_version(request: Request) -> Response:
    return await _create(request, "", "version")


@router.post("/models/{owner}/{name}/predictions")
async def create_by_model(request: Request, owner: str, name: str) -> Response:
    return await _create(request, f"{owner}/{name}")


@router.post("/deployments/{owner}/{name}/predictions")
async def create_by_deployment(request: Request, owner: str, name: str) -> Response:
    return await _create(request, f"deployments/{owner}/{name}")


@router.post("/models/{owner}/{name}/versions/{version}/trainings")
async def create_training(request: Request, owner: str, name: str, version: str) -> Response:
    return await _create(request, f"{TRAININGS}{owner}/{name}:{version}?destination=", "destination")


async def _create(request: Request, name: str, last_part: str | None = None) -> Response:
    """`last_part` is the body's field that completes the model's name."""
    began_at, headers = asyncio.get_running_loop().time(), request.headers
    services, caller = await tenant_of(request)
    body = await body_of(request, Create)
    if last_part:
        if not getattr(body, last_part):
            raise Refusal(422, "invalid_request", f"`{last_part}` is missing.")
        name += getattr(body, last_part)
    fields = {
        **services.facade.destination(caller.tenant, name),
        "callback_url": body.webhook or body.webhook_completed or None,
        "deadline_seconds": _cancel_after(headers.get("cancel-after")),
    }
    try:
        job_request = msgspec.convert(fields, JobRequest)
        job_request.input = services.facade.with_own_files(body.input)
    except msgspec.ValidationError as error:
        raise Refusal(422, "invalid_request", f"{error}.".replace("callback_url", "webhook")) from None
    key = headers.get("idempotency-key", new_id("keyless"))
    created = await services.submission.create(
        caller, job_request, key, traceparent=headers.get("traceparent"), webhook=_filter_of(body), if_uncertain="fail"
    )
    wait_seconds = min(wait_seconds_of(request), WAIT_SECONDS_MAX)
    ended = await _end_by(services, created.job, began_at + wait_seconds - ANSWER_SECONDS) if wait_seconds else None
    # `run()` takes any status but `starting` for the end.
    view = ended or services.predictions.starting(created.job, json_text(job_request.input))
    applied = {"preference-applied": f"wait={wait_seconds}"} if wait_seconds else {}
    return answer(view, 201, {"location": view["urls"]["get"], **applied})


async def _end_by(services: FacadeServices, job: JobRecord, moment: float) -> Prediction | None:
    """It never raises: the job is recorded, and a caller that saw an error would pay for it again."""
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout_at(moment):
                job = await services.jobs.settled(job, WAIT_SECONDS_MAX)
                return await services.predictions.ended(job) if job.row.finished_at else None
    except Exception as error:
        log.warning("Answering %s without waiting for it: %r", job.row.job_id, error)
    return None


def _filter_of(body: Create) -> WebhookFilter | None:
    if not body.webhook:
        return WebhookFilter(("completed",)) if body.webhook_completed else None
    events = DEFAULT_EVENTS if body.webhook_events_filter is None else body.webhook_events_filter
    if "output" in events:  # Files and the last of a text come only with the end.
        events += ("completed",)
    return WebhookFilter(tuple(dict.fromkeys(events)))


def _cancel_after(header: str | None) -> int | None:
    if header is None:
        return None
    if parts := _DURATION.fullmatch(header):
        hours, minutes, seconds = map(int, parts.groups("0"))
        if CANCEL_AFTER_SECONDS_MIN <= (total := hours * 3600 + minutes * 60 + seconds) <= YEAR_SECONDS:
            return total
    raise Refusal(422, "invalid_request", "Cancel-After must be from 5 seconds to a year, such as 30, 90s or 1h30m.")
