"""The four routes that create."""

import asyncio
import hashlib
import logging
import re
from collections.abc import Awaitable
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any, TypeVar

import msgspec
from fastapi import APIRouter, Request, Response
from msgspec import Raw, Struct
from starlette.background import BackgroundTask

from jobrelay.adapters.replicate import TRAININGS
from jobrelay.api.facade.keyless import KeylessCreates
from jobrelay.api.facade.protocol import label_header, own_header, services_of, tenant_of
from jobrelay.api.facade.services import FacadeServices
from jobrelay.api.facade.views import ROOT, Prediction, rejection_of
from jobrelay.api.http import answer, body_of, wait_seconds_of
from jobrelay.ledger import reads
from jobrelay.net import asgi
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.records import JobRecord, WebhookFilter
from jobrelay.schemas.requests import YEAR_SECONDS, JobRequest
from jobrelay.schemas.states import WebhookEvent
from jobrelay.schemas.text import JsonText, json_text
from jobrelay.schemas.views import ApiKey

log = logging.getLogger(__name__)
router = APIRouter(prefix=ROOT, include_in_schema=False)

# One SDK gives up at 60 seconds and creates again. Another allows half a second beyond the wait that it asked for.
WAIT_SECONDS_MAX = 59
# Before 3.0.45, `@ai-sdk/replicate` fails unless the create's answer holds the image. Its requests name only the
# version of `provider-utils` that it pins.
AI_SDK_POLLS_SINCE = (5, 0, 44)
WAIT_SECONDS_WITHOUT_POLLING = 290  # Node's `fetch` gives up at 300.
ANSWER_SECONDS = 0.25
READ_BACK_SECONDS = 0.5
RETRY_COUNT = "x-stainless-retry-count"
CANCEL_AFTER_SECONDS_MIN = 5
DEFAULT_EVENTS: tuple[WebhookEvent, ...] = ("output", "completed")

_DURATION = re.compile(r"(?:(\d{1,9})h)?(?:(\d{1,9})m)?(?:(\d{1,9})s?)?", re.ASCII)
_COUNT = re.compile(r"[0-9]{1,6}")
_AI_SDK = re.compile(r"ai-sdk/provider-utils/(\d{1,4})\.(\d{1,4})\.(\d{1,4})")
_keyless_creates = cache(KeylessCreates)  # One for each ledger.

Result = TypeVar("Result")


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
    wait_seconds = _wait_seconds(request)
    answer_at = asyncio.get_running_loop().time() + wait_seconds - ANSWER_SECONDS
    services, caller = await tenant_of(request)
    job_request, webhook = _translated(services, caller, await body_of(request, Create), request, name, last_part)
    keyless, key, ticket = _keyless_creates(services.ledger), request.headers.get("idempotency-key"), None
    with ExitStack() as stack:
        left = stack.enter_context(asgi.watching_for_disconnect(request.receive))
        if key is None:
            fingerprint = hashlib.sha256(msgspec.json.encode((caller.tenant, job_request, webhook))).hexdigest()
            ticket = stack.enter_context(keyless.ticket(caller.tenant, fingerprint, _retries_of(request)))
            key = await _unless(left, ticket.key)
        if key is None:
            # Its retry may have overtaken it, and a job made now would be a second one.
            raise Refusal(400, "body_cut_short", "The connection closed before the job was recorded.")
        traceparent = request.headers.get("traceparent")
        created = await services.submission.create(
            caller, job_request, key, traceparent=traceparent, webhook=webhook, if_uncertain="fail"
        )
        # A big input is read back after the wait, so that waiting takes no memory.
        keeps_input = not wait_seconds or len(job_request.input) <= asgi.SMALL_BODY_BYTES
        job, job_input = created.job, json_text(job_request.input) if keeps_input else None
        del job_request
        view, key_id = None, caller.key_id
        if wait_seconds:
            asgi.release_body(request.scope)
            view = await _unless(left, _after_wait(services, key_id, job, job_input, answer_at))
        if isinstance(view, Refusal):
            if ticket:
                ticket.is_answered = True
            raise view
        # `run()` takes any status but `starting` for the end.
        view = services.predictions.for_key(view or services.predictions.starting(job, job_input or "null"), key_id)
        applied = {"preference-applied": f"wait={wait_seconds}"} if wait_seconds else {}
        response = answer(view, 201, {"location": view["urls"]["get"], **applied})
        if ticket:
            ticket.is_answered, response.background = not left.done(), BackgroundTask(keyless.reported)
        return response


def _translated(
    services: FacadeServices, caller: ApiKey, body: Create, request: Request, name: str, last_part: str | None
) -> tuple[JobRequest, WebhookFilter | None]:
    if last_part:
        if not getattr(body, last_part):
            raise Refusal(422, "invalid_request", f"`{last_part}` is missing.")
        name += getattr(body, last_part)
    fields = {
        **services.facade.destination(caller.tenant, name),
        "callback_url": body.webhook or body.webhook_completed or None,
        "deadline_seconds": _cancel_after(request.headers.get("cancel-after")),
        "user": label_header(request, "user"),
        "group": label_header(request, "group"),
        "priority": _json_header(request, "priority", int, 0),
    }
    try:
        job_request = msgspec.convert(fields, JobRequest)
        job_request.metadata = _json_header(request, "metadata", Raw, job_request.metadata)
        job_request.input = services.facade.with_own_files(body.input)
    except msgspec.ValidationError as error:
        raise Refusal(422, "invalid_request", f"{error}.".replace("callback_url", "webhook")) from None
    return job_request, _filter_of(body)


def _json_header(request: Request, name: str, shape: type[Result], default: Result) -> Result:
    if (text := own_header(request, name)) is None:
        return default
    asgi.check_depth(text.encode(), services_of(request).settings.limits)
    try:
        return msgspec.json.decode(text, type=shape)
    except msgspec.DecodeError as error:
        raise Refusal(422, "invalid_request", f"The header Jobrelay-{name.title()}: {error}.") from None


def _wait_seconds(request: Request) -> int:
    asked = wait_seconds_of(request)
    if asked <= WAIT_SECONDS_MAX:
        return asked
    ai_sdk = _AI_SDK.search(request.headers.get("user-agent", ""))
    never_polls = ai_sdk and tuple(map(int, ai_sdk.groups())) < AI_SDK_POLLS_SINCE
    return WAIT_SECONDS_WITHOUT_POLLING if never_polls else WAIT_SECONDS_MAX


def _retries_of(request: Request) -> int:
    count = request.headers.get(RETRY_COUNT, "")
    return int(count) if _COUNT.fullmatch(count) else 0


async def _unless(left: asyncio.Future[None], work: Awaitable[Result]) -> Result | None:
    """The result of `work`, or None as soon as the caller has left."""
    working = asyncio.ensure_future(work)
    either: list[asyncio.Future[Any]] = [working, left]
    try:
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        return None if left.done() else working.result()
    finally:
        working.cancel()


async def _after_wait(
    services: FacadeServices, key_id: str, job: JobRecord, job_input: JsonText | None, moment: float
) -> Prediction | Refusal | None:
    """It never raises: a caller that saw an error might pay for the job again. One that was refused cost nothing."""
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout_at(moment):
                settled = services.jobs.settled(job, WAIT_SECONDS_WITHOUT_POLLING)
                job = await services.authenticator.while_valid(key_id, settled)
                if job.row.finished_at:
                    return rejection_of(job.row) or await services.predictions.ended(job)
        if job_input is None:
            async with asyncio.timeout(READ_BACK_SECONDS):
                job_input = await reads.job_input(services.ledger.database, job.row.job_id)
            return services.predictions.starting(job, job_input or "null")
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
