"""A job's timeline as server-sent events."""

from collections.abc import AsyncIterator

import msgspec
from fastapi import Response
from fastapi.responses import StreamingResponse

from jobrelay.schemas.errors import Refusal, Unavailable
from jobrelay.schemas.records import JobRecord
from jobrelay.schemas.views import Job, JobEvent
from jobrelay.service.services import Services

END = "end"


def event_stream(services: Services, job: JobRecord, last_event_id: str | None) -> Response:
    if last_event_id == END:
        return Response(status_code=204)  # The one answer after which a browser stops reconnecting.
    if last_event_id and not (last_event_id.isascii() and last_event_id.isdecimal() and len(last_event_id) < 19):
        raise Refusal(400, "invalid_request", "Last-Event-ID is not the id of an event of this stream.")
    frames = _frames(services.jobs.follow(job.row.job_id, int(last_event_id or 0)))
    headers = {"cache-control": "no-store", "x-accel-buffering": "no"}
    return StreamingResponse(frames, headers=headers, media_type="text/event-stream")


async def _frames(items: AsyncIterator[JobEvent | Job | None]) -> AsyncIterator[bytes]:
    try:
        async for item in items:
            if item is None:
                yield b": waiting\n\n"
                continue
            event_id, name = (item.id, item.kind) if isinstance(item, JobEvent) else (END, END)
            yield f"id: {event_id}\nevent: {name}\ndata: ".encode() + msgspec.json.encode(item) + b"\n\n"
    except Unavailable:
        return  # The caller reconnects, and resumes after its last id.
