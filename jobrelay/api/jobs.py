"""Routes for jobs and sources."""

from typing import Annotated, get_args

from fastapi import APIRouter, Path, Query, Request, Response
from pydantic import AwareDatetime

from jobrelay.api.http import (
    Limit,
    Links,
    QueryLabel,
    Tenant,
    Text,
    answer,
    body_of,
    caller_of,
    choices,
    viewer_of,
    wait_seconds_of,
    while_allowed,
)
from jobrelay.api.openapi import PREFER, header, route_docs
from jobrelay.api.sse import event_stream, live_stream
from jobrelay.ledger.creation import Created
from jobrelay.ledger.reads import JobFilter
from jobrelay.net import asgi
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.identity import DEFAULT_ACTION
from jobrelay.schemas.records import JobRecord
from jobrelay.schemas.requests import BatchRequest, JobRequest
from jobrelay.schemas.states import State
from jobrelay.schemas.views import Batch, BatchItem, Job, LiveOutput, Page, Receipt, Timeline
from jobrelay.service.services import Services
from jobrelay.service.viewer import Viewer

router = APIRouter(prefix="/v1", tags=["jobs"])

_KEY = header("Idempotency-Key", "The same key and request return the same job. Required without `source`.")
_LAST_EVENT = header("Last-Event-ID", "Resumes an event stream after this event.")
_TIMELINE = route_docs(Timeline, statuses=(200, 204), headers=(_LAST_EVENT,))
_TIMELINE["responses"][200]["content"]["text/event-stream"] = {}
_LIVE = route_docs(LiveOutput, statuses=(200, 204))
_LIVE["responses"][200]["content"]["text/event-stream"] = {}


async def _settled(services: Services, request: Request, job: JobRecord, seconds: int) -> JobRecord:
    return await while_allowed(request, services.jobs.settled(job, seconds)) if seconds else job


async def _job(services: Services, request: Request, job: JobRecord, viewer: Viewer | None = None) -> Response:
    job = await _settled(services, request, job, wait_seconds_of(request))
    return answer((await services.jobs.explain([job], viewer))[0])


async def _created(services: Services, request: Request, created: Created) -> Response:
    wait_seconds = wait_seconds_of(request)
    job = await _settled(services, request, created.job, wait_seconds)
    # A job that was just made is rendered without `explain`, which saves every create a query.
    view = services.jobs.render(job) if created.is_new and not wait_seconds else (await services.jobs.explain([job]))[0]
    return answer(view, 201 if created.is_new else 200, {"location": f"/v1/jobs/{view.job_id}"})


@router.post("/jobs", **route_docs(Job, body=JobRequest, statuses=(201, 200), headers=(_KEY, PREFER)))
async def create_job(request: Request) -> Response:
    """Record a job. 201 for a new one, 200 for a repeat, 409 if the key came with another request."""
    services, caller = await caller_of(request)
    body, headers = await body_of(request, JobRequest), request.headers
    created = await services.submission.create(
        caller, body, headers.get("idempotency-key"), traceparent=headers.get("traceparent")
    )
    del body
    asgi.release_body(request.scope)
    return await _created(services, request, created)


@router.post("/jobs/batch", **route_docs(Batch, body=BatchRequest))
async def create_jobs(request: Request) -> Response:
    """Record up to 1,000 jobs, each under its own key. Each is answered by itself, in the order given."""
    services, caller = await caller_of(request)
    jobs = (await body_of(request, BatchRequest)).jobs
    items = [
        BatchItem(it.status, problem=asgi.problem_of(it))
        if isinstance(it, Refusal)
        else BatchItem(201 if it.is_new else 200, services.jobs.render(it.job))
        for it in await services.submission.create_many(caller, jobs, request.headers.get("traceparent"))
    ]
    return answer(Batch(items))


@router.get("/jobs", **route_docs(Page[Job]))
async def list_jobs(
    request: Request,
    state: Annotated[list[str] | None, Query(description=f"Any of {', '.join(get_args(State))}.")] = None,
    user: QueryLabel = None,
    group: QueryLabel = None,
    model: QueryLabel = None,
    action: QueryLabel = None,
    since: Annotated[AwareDatetime | None, Query(description="Created at this time or later.")] = None,
    until: Annotated[AwareDatetime | None, Query(description="Created before this time.")] = None,
    provider: Text = None,
    provider_job_id: Text = None,
    source_id: Text = None,
    request_key: Text = None,
    route: Text = None,
    shadows: Annotated[bool, Query(description="Only shadows, which are otherwise left out.")] = False,
    tenant: Tenant = None,
    cursor: Text = None,
    limit: Limit = 50,
    links: Links = False,
) -> Response:
    """Newest first."""
    services, viewer = await viewer_of(request, links)
    wanted = JobFilter(
        tenant=tenant,
        states=choices("state", state, State),
        user=user,
        group=group,
        model=model,
        action=action,
        since=since,
        until=until,
        provider=provider,
        provider_job_id=provider_job_id,
        source_id=source_id,
        request_key=request_key,
        route=route,
        shadows=shadows,
    )
    return answer(await services.jobs.list_for(viewer, wanted, cursor, limit))


@router.get("/jobs/{job_id}", **route_docs(Job, headers=(PREFER,)))
async def get_job(request: Request, job_id: str, links: Links = False) -> Response:
    services, viewer = await viewer_of(request, links)
    return await _job(services, request, await services.jobs.get(viewer.caller, job_id), viewer)


@router.get("/jobs/{job_id}/events", **_TIMELINE)
async def get_job_events(request: Request, job_id: str, links: Links = False) -> Response:
    """Each state and decision, with who made it and why. With `Accept: text/event-stream`, live until the end."""
    services, viewer = await viewer_of(request, links)
    job = await services.jobs.get(viewer.caller, job_id)
    if "text/event-stream" in request.headers.get("accept", ""):
        return event_stream(services, viewer, job, request.headers.get("last-event-id"))
    return answer(viewer.timeline(await services.jobs.timeline(job)))


@router.get("/jobs/{job_id}/live", **_LIVE)
async def get_live_output(request: Request, job_id: str, links: Links = False) -> Response:
    """A running job's text, logs and progress so far. With `Accept: text/event-stream`, as they grow."""
    services, viewer = await viewer_of(request, links)
    job = await services.jobs.get(viewer.caller, job_id)
    if "text/event-stream" in request.headers.get("accept", ""):
        return live_stream(services, viewer, job, request.headers.get("last-event-id"))
    return answer(viewer.live(await services.live.now(job)))


@router.delete("/jobs/{job_id}", **route_docs(Receipt))
async def erase_job(request: Request, job_id: str) -> Response:
    """Erase a job's input, output and files for good. An open job is canceled. A tombstone stays."""
    services, caller = await caller_of(request)
    return answer(await services.erasure.erase_job(caller, await services.jobs.get(caller, job_id)))


@router.post("/jobs/{job_id}/resend-callback", **route_docs(Job))
async def resend_callback(request: Request, job_id: str) -> Response:
    """Deliver an ended job's callback again, with the same event id."""
    services, caller = await caller_of(request)
    job = await services.jobs.get(caller, job_id)
    return await _job(services, request, await services.jobs.resend_callback(job, caller))


@router.post("/jobs/{job_id}/cancel", **route_docs(Job, headers=(PREFER,)))
async def cancel_job(request: Request, job_id: str) -> Response:
    """Ask for a cancel. If the provider finished first, the job completes."""
    services, caller = await caller_of(request)
    job = await services.jobs.get(caller, job_id)
    return await _job(services, request, await services.jobs.cancel(job, caller))


@router.post("/jobs/{job_id}/poll", **route_docs(Job, headers=(PREFER,)))
async def poll_job(request: Request, job_id: str) -> Response:
    """Make the next status read due now."""
    services, caller = await caller_of(request)
    job = await services.jobs.get(caller, job_id)
    return await _job(services, request, await services.jobs.poll(job, caller))


@router.post("/jobs/{job_id}/retry", **route_docs(Job, statuses=(201, 200), headers=(PREFER,)))
async def retry_job(request: Request, job_id: str) -> Response:
    """Run a failed or canceled job again, as a new, linked job. Asking twice returns the same one."""
    services, caller = await caller_of(request)
    job = await services.jobs.get(caller, job_id)
    return await _created(services, request, await services.submission.retry(job, caller))


@router.get("/sources/{source_id:path}/current", **route_docs(Job))
async def get_current_result(
    request: Request,
    source_id: Annotated[str, Path(pattern=r"^[^\x00]*$")],
    action: Annotated[str, Query(pattern=r"^[^\x00]*$")] = DEFAULT_ACTION,
    tenant: Tenant = None,
) -> Response:
    """The completed job of the source's highest version, or 404 with that job's id and state."""
    services, caller = await caller_of(request)
    return answer(
        services.jobs.render(await services.jobs.current(caller, source_id, action or DEFAULT_ACTION, tenant))
    )
