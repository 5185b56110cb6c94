"""A job's timeline and its live output, as server-sent events."""

from collections.abc import AsyncIterator
from contextlib import suppress

import msgspec
from fastapi import Response
from fastapi.responses import StreamingResponse

from jobrelay.schemas.errors import Refusal, Unavailable
from jobrelay.schemas.records import JobRecord
from jobrelay.service.live import Piece
from jobrelay.service.services import Services
from jobrelay.service.viewer import Viewer

END = "end"
KEEP_ALIVE = b": waiting\n\n"


def event_stream(services: Services, viewer: Viewer, job: JobRecord, last_event_id: str | None) -> Response:
    if last_event_id == END:
        return Response(status_code=204)  # A browser stops reconnecting when it gets a 204.

    async def frames(after: int) -> AsyncIterator[bytes]:
        async for item in services.jobs.follow(job.row.job_id, after):
            if isinstance(item, JobRecord):
                yield _frame(END, END, viewer.job(item, services.jobs.render(item)))
            elif item and (event := viewer.event(item)):
                yield _frame(event.id, event.kind, event)
            else:
                yield KEEP_ALIVE

    return streamed(services.authenticator.each_while_allowed(viewer.caller, frames(position(last_event_id))))


def live_stream(services: Services, viewer: Viewer, job: JobRecord, last_event_id: str | None) -> Response:
    """An event's id is how many characters of output have been sent, so a reconnect repeats none."""
    if last_event_id == END:
        return Response(status_code=204)

    async def frames(chars_known: int) -> AsyncIterator[bytes]:
        async for chars, item in resumed(services, job.row.job_id, chars_known):
            if item is None:
                yield KEEP_ALIVE
            elif isinstance(item, JobRecord):
                yield _frame(END, END, viewer.job(item, services.jobs.render(item)))
            elif item.kind != "logs" or viewer.sees("logs"):
                yield _frame(chars, item.kind, float(item.text) if item.kind == "progress" else item.text)

    return streamed(services.authenticator.each_while_allowed(viewer.caller, frames(position(last_event_id))))


async def resumed(
    services: Services, job_id: str, chars_known: int
) -> AsyncIterator[tuple[int, Piece | JobRecord | None]]:
    """Follow a job's live output, skipping the first `chars_known` characters, which the caller has already.

    Each item comes with the number of characters that the caller has once it gets that item.
    """
    chars = 0
    async for item in services.live.follow(job_id):
        if isinstance(item, Piece) and item.kind == "output":
            unknown, chars = item.text[max(0, chars_known - chars) :], chars + len(item.text)
            if unknown:
                yield chars, Piece("output", unknown)
        else:
            yield max(chars, chars_known), item


def streamed(frames: AsyncIterator[bytes]) -> Response:
    async def until_cut_short() -> AsyncIterator[bytes]:
        # The caller reconnects. It then resumes after its last id, or is told that its key or token has ended.
        with suppress(Unavailable, Refusal):
            async for frame in frames:
                yield frame

    headers = {"cache-control": "no-store", "x-accel-buffering": "no"}
    return StreamingResponse(until_cut_short(), headers=headers, media_type="text/event-stream")


def position(last_event_id: str | None) -> int:
    if last_event_id and not (last_event_id.isascii() and last_event_id.isdecimal() and len(last_event_id) < 19):
        raise Refusal(400, "invalid_request", "Last-Event-ID is not the id of an event of this stream.")
    return int(last_event_id or 0)


def _frame(event_id: int | str, name: str, data: object) -> bytes:
    return f"id: {event_id}\nevent: {name}\ndata: ".encode() + msgspec.json.encode(data) + b"\n\n"
