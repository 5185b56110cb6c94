"""Streams a prediction's output as Replicate's events. The URL is the credential, since one SDK sends no key."""

import re
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import orjson
from fastapi import APIRouter, Request, Response

from jobrelay.api.facade.protocol import services_of
from jobrelay.api.facade.services import FacadeServices
from jobrelay.api.facade.views import ROOT, error_text
from jobrelay.api.sse import END, KEEP_ALIVE, position, resumed, streamed
from jobrelay.ledger import fit
from jobrelay.net import asgi
from jobrelay.schemas.errors import Refusal, Unavailable
from jobrelay.schemas.records import JobRecord
from jobrelay.schemas.views import ApiKey

router = APIRouter(prefix=ROOT, include_in_schema=False)

OPEN_AFTER_END = timedelta(hours=1)
CUT_SHORT = "The stream was cut short. The prediction goes on: read it, or open the stream again."

_LINE_BREAK = re.compile(r"\r\n|\r|\n")
_REASONS = {"completed": "{}", "failed": '{"reason":"error"}', "canceled": '{"reason":"canceled"}'}


@router.get("/streams/{token}")
async def stream_prediction(request: Request, token: str) -> Response:
    services, last_event_id = services_of(request), request.headers.get("last-event-id")
    named = services.predictions.stream_tokens.read(token)
    if named is None:
        raise Refusal(404, "not_found", "This is not the URL of a stream.")
    job_id, key_id = named
    key = await services.authenticator.check(key_id) if key_id else None
    if key is None:
        fit.require_current(await fit.is_current(services.ledger.database))
    job = await services.jobs.load(job_id)
    asgi.charge_to(request.scope, job.row.tenant)
    if _is_closed(job):
        raise Refusal(410, "stream_closed", "This stream is closed. Read the prediction instead.")
    if last_event_id == END:
        return Response(status_code=204)
    return streamed(_frames(services, job_id, key, position(last_event_id)))


def _is_closed(job: JobRecord) -> bool:
    """A stream hands out links, so it must not outlive them."""
    is_old = job.row.finished_at is not None and datetime.now(UTC) > job.row.finished_at + OPEN_AFTER_END
    return is_old or job.row.erased_at is not None or any(asset.link_epoch for asset in job.assets)


async def _frames(services: FacadeServices, job_id: str, key: ApiKey | None, chars: int) -> AsyncIterator[bytes]:
    items = resumed(services, job_id, chars)
    with suppress(Unavailable, Refusal):
        async for sent, item in services.authenticator.each_while_allowed(key, items) if key else items:
            chars = sent
            if item is None:
                yield KEEP_ALIVE
            elif isinstance(item, JobRecord):
                yield b"".join(_last_frames(services, item, chars))
                return
            elif item.kind != "progress":
                yield _frame(chars, item.kind, item.text)
    # The SDKs never reconnect, so without an error they would take part of the text for all of it.
    yield _error(chars, CUT_SHORT)


def _last_frames(services: FacadeServices, job: JobRecord, chars: int) -> Iterator[bytes]:
    for asset in job.assets:
        if asset.position is not None:
            yield _frame(chars, "output", services.predictions.link(asset))
    if error := error_text(job.row):
        yield _error(chars, error)
    yield _frame(END, "done", _REASONS[job.row.state])


def _error(chars: int, detail: str) -> bytes:
    return _frame(chars, "error", orjson.dumps({"detail": detail}).decode())


def _frame(event_id: int | str, name: str, text: str) -> bytes:
    lines = "".join(f"data: {line}\n" for line in _LINE_BREAK.split(text))
    return f"event: {name}\nid: {event_id}\n{lines}\n".encode()
