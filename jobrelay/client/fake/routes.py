"""The part of the HTTP API that the clients' methods use, on the fake's memory."""

import secrets
import time
from collections.abc import Callable, Iterator
from datetime import UTC, date, datetime, timedelta
from http import HTTPStatus
from itertools import takewhile
from typing import Any, NamedTuple, TypeVar

import msgspec
from httpx import Request
from msgspec import UNSET

from jobrelay.client.fake.files import URL, File
from jobrelay.client.fake.installation import Installation
from jobrelay.client.fake.jobs import FakeJob
from jobrelay.client.live import EVENT_STREAM
from jobrelay.client.verbs import JobFilters
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.groups import CloseRequest, Group
from jobrelay.schemas.render import render_asset
from jobrelay.schemas.requests import BatchRequest, ErasureRequest, JobRequest, LinkRequest, TokenRequest
from jobrelay.schemas.states import State
from jobrelay.schemas.usage import Budget, BudgetRequest, Dimension, Removal, Usage
from jobrelay.schemas.views import (
    Asset,
    Batch,
    BatchItem,
    CallbackSecret,
    Job,
    Link,
    LiveOutput,
    Page,
    Problem,
    Receipt,
    Token,
)

Shape = TypeVar("Shape")
Route = Callable[..., Any]

ROUTES: dict[str, Route] = {}


class Pending(NamedTuple):
    """A body that is not ready yet. An empty chunk asks for a pause."""

    chunks: Iterator[bytes]
    content_type: str = "application/json"


class _JobQuery(msgspec.Struct):
    links: bool = False
    limit: int = 50
    cursor: str | None = None
    state: list[State] | None = None
    since: datetime | None = None
    until: datetime | None = None


class _UsageQuery(msgspec.Struct):
    by: list[Dimension] = []
    since: date | None = None
    until: date | None = None
    user: str | None = None


# Each of these filters is a field of a job's row.
_EXACT_FILTERS = JobFilters.__annotations__.keys() - set(_JobQuery.__struct_fields__)


def _route(pattern: str) -> Callable[[Route], Route]:
    """Each `*` in the pattern is a segment of the path, and an argument of the route."""
    return lambda route: ROUTES.setdefault(pattern, route)


def _body(request: Request, shape: type[Shape]) -> Shape:
    try:
        return msgspec.json.decode(request.content or b"{}", type=shape)
    except msgspec.ValidationError as error:
        raise Refusal(400, "invalid_request", f"{error}.") from None


def _query(request: Request, shape: type[Shape]) -> Shape:
    given = request.url.params
    values = {name: given.get_list(name) if name in ("state", "by") else given[name] for name in given}
    try:
        return msgspec.convert(values, shape, strict=False)
    except msgspec.ValidationError as error:
        raise Refusal(400, "invalid_request", f"{error}.") from None


def _wants_links(request: Request) -> bool:
    return "true" in request.url.params.get_list("links")


def _waited(request: Request, read: Callable[[], Shape], end_of: Callable[[Shape], object]) -> Shape | Pending:
    """Answer now, or with `Prefer: wait` once the end has come or the time has run out."""
    seconds = int(request.headers.get("prefer", "0").removeprefix("wait="))
    now, ends_at = read(), time.monotonic() + seconds

    def chunks() -> Iterator[bytes]:
        while not end_of(latest := read()) and time.monotonic() < ends_at:
            yield b""
        yield msgspec.json.encode(latest)

    return Pending(chunks()) if seconds else now


def _job(relay: Installation, request: Request, job: FakeJob) -> Job | Pending:
    return _waited(request, lambda: relay.jobs.view(job, links=_wants_links(request)), lambda it: it.finished_at)


@_route("POST /v1/jobs")
def _create(relay: Installation, request: Request) -> Job | Pending:
    return _job(relay, request, relay.create(_body(request, JobRequest), request.headers.get("idempotency-key"))[0])


@_route("POST /v1/jobs/batch")
def _create_many(relay: Installation, request: Request) -> Batch:
    items = []
    for body in _body(request, BatchRequest).jobs:
        try:
            job, is_new = relay.create(body.without_key(), body.key)
            items.append(BatchItem(201 if is_new else 200, relay.jobs.view(job)))
        except Refusal as refusal:
            items.append(BatchItem(refusal.status, problem=problem_of(refusal)))
    return Batch(items)


def problem_of(refusal: Refusal) -> Problem:
    return Problem("about:blank", HTTPStatus(refusal.status).phrase, refusal.status, refusal.code, str(refusal))


@_route("GET /v1/jobs")
def _list(relay: Installation, request: Request) -> Page[Job]:
    query, given = _query(request, _JobQuery), request.url.params
    if unknown := given.keys() - _EXACT_FILTERS - set(_JobQuery.__struct_fields__):
        raise Refusal(400, "unknown_parameter", f"There is no parameter {min(unknown)!r}.")
    older = takewhile(lambda job: job.row.job_id != query.cursor, relay.jobs.all.values())
    jobs = [
        job
        for job in reversed(list(older))
        if all(getattr(job.row, name) == given[name] for name in _EXACT_FILTERS & given.keys())
        and (query.state is None or job.row.state in query.state)
        and (query.since is None or job.row.created_at >= query.since)
        and (query.until is None or job.row.created_at < query.until)
    ]
    page = [relay.jobs.view(job, links=query.links) for job in jobs[: query.limit]]
    return Page(page, page[-1].job_id if len(jobs) > query.limit else None)


@_route("GET /v1/jobs/*")
def _get(relay: Installation, request: Request, job_id: str) -> Job | Pending:
    return _job(relay, request, relay.jobs.get(job_id))


@_route("GET /v1/jobs/*/live")
def _live(relay: Installation, request: Request, job_id: str) -> LiveOutput | Pending:
    job = relay.jobs.get(job_id)

    def frames() -> Iterator[bytes]:
        text, logs, progress = "", "", None
        while True:
            news = {"output": job.text[len(text) :], "logs": job.logs[len(logs) :]}
            events: dict[str, object] = {kind: new for kind, new in news.items() if new}
            if job.progress != progress:
                events["progress"] = job.progress
            if job.row.finished_at:
                events["end"] = relay.jobs.view(job, links=_wants_links(request))
            text, logs, progress = job.text, job.logs, job.progress
            yield b"".join(b"event: %b\ndata: %b\n\n" % (it.encode(), msgspec.json.encode(events[it])) for it in events)
            if "end" in events:
                return

    if request.headers["accept"] == EVENT_STREAM:
        return Pending(frames(), EVENT_STREAM)
    return LiveOutput(job.text or None, job.logs or None, job.progress)


@_route("POST /v1/jobs/*/cancel")
def _cancel(relay: Installation, request: Request, job_id: str) -> Job | Pending:
    relay.jobs.cancel(relay.jobs.get(job_id))
    return _job(relay, request, relay.jobs.get(job_id))


@_route("POST /v1/jobs/*/retry")
def _retry(relay: Installation, request: Request, job_id: str) -> Job | Pending:
    return _job(relay, request, relay.retry(relay.jobs.get(job_id))[0])


@_route("DELETE /v1/jobs/*")
def _erase_job(relay: Installation, request: Request, job_id: str) -> Receipt:
    return relay.erase([relay.jobs.get(job_id)], [])


@_route("POST /v1/erasures")
def _erase_many(relay: Installation, request: Request) -> Receipt:
    scope = _body(request, ErasureRequest)
    jobs = [job for job in relay.jobs.all.values() if scope.user in (UNSET, job.row.user)]
    uploads = [it for it in relay.files.assets.values() if it.job_id is None and scope.user in (UNSET, it.user)]
    if scope.source_id:
        return relay.erase([job for job in jobs if job.row.source_id == scope.source_id], [])
    return relay.erase(jobs, uploads)


@_route("POST /v1/files")
def _upload(relay: Installation, request: Request) -> Asset:
    file, key = File(request.content, request.url.params.get("name")), request.headers["idempotency-key"]
    return render_asset(relay.files.upload(file, key, request.url.params.get("user")), URL)


@_route("GET /v1/assets/*")
def _download(relay: Installation, request: Request, asset_id: str) -> bytes:
    return relay.files.content(asset_id)


@_route("DELETE /v1/assets/*")
def _erase_upload(relay: Installation, request: Request, asset_id: str) -> Receipt:
    asset = relay.files.get(asset_id)
    if asset.job_id:
        raise Refusal(409, "asset_of_job", f"This file is an output of {asset.job_id}. Erase the job.")
    return relay.erase([], [asset])


@_route("POST /v1/assets/*/link")
def _link(relay: Installation, request: Request, asset_id: str) -> Link:
    return relay.files.link(relay.files.get(asset_id), _body(request, LinkRequest).expires_in_seconds)


@_route("DELETE /v1/assets/*/link")
def _revoke_links(relay: Installation, request: Request, asset_id: str) -> Asset:
    relay.files.revoke_links(relay.files.get(asset_id))
    return render_asset(relay.files.get(asset_id), URL)


@_route("GET /v1/links/*/*")
def _open_link(relay: Installation, request: Request, token: str, name: str) -> bytes:
    return relay.files.content(relay.files.linked_id(token))


@_route("GET /v1/groups/*")
def _group(relay: Installation, request: Request, group: str) -> Group | Pending:
    return _waited(request, lambda: relay.group(group), lambda it: it.ended_at)


@_route("POST /v1/groups/*/close")
def _close_group(relay: Installation, request: Request, group: str) -> Group:
    _body(request, CloseRequest)
    relay.close_group(group)
    return relay.group(group)


@_route("POST /v1/groups/*/cancel")
def _cancel_group(relay: Installation, request: Request, group: str) -> Group:
    relay.close_group(group)
    for job in relay.members(group):
        relay.jobs.cancel(job)
    return relay.group(group)


@_route("GET /v1/users/*/budget")
def _budget(relay: Installation, request: Request, user: str) -> Budget:
    return relay.spending.budget(user)


@_route("PUT /v1/users/*/budget")
def _set_budget(relay: Installation, request: Request, user: str) -> Budget:
    relay.spending.limits[user] = _body(request, BudgetRequest)
    return relay.spending.budget(user)


@_route("DELETE /v1/users/*/budget")
def _delete_budget(relay: Installation, request: Request, user: str) -> Removal:
    return Removal(relay.spending.limits.pop(user, None) is not None)


@_route("GET /v1/usage")
def _usage(relay: Installation, request: Request) -> Usage:
    query = _query(request, _UsageQuery)
    return relay.spending.usage(query.by, query.since, query.until, query.user)


@_route("POST /v1/tokens")
def _token(relay: Installation, request: Request) -> Token:
    grant, token = _body(request, TokenRequest), f"jrt_{secrets.token_hex(16)}"
    for job_id in grant.job_ids or ():
        relay.jobs.get(job_id)
    relay.tokens[token] = grant
    return Token(token, datetime.now(UTC) + timedelta(seconds=grant.expires_in_seconds))


@_route("GET /v1/callback-secret")
def _callback_secret(relay: Installation, request: Request) -> CallbackSecret:
    return CallbackSecret(relay.callback_secret, 1, None)
