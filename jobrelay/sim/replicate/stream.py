"""A prediction's output as server-sent events."""

from contextlib import suppress

import msgspec
from aiohttp import web

from jobrelay.sim.lifecycle import Lifecycle
from jobrelay.sim.replicate.prediction import Prediction
from jobrelay.sim.replicate.views import ERROR

REASONS = {"succeeded": {}, "failed": {"reason": "error"}}


async def stream(request: web.Request, prediction: Prediction, lifecycle: Lifecycle[Prediction]) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-store"})
    stamp = int(prediction.created_at.timestamp())

    async def send(event: str, number: int, data: str) -> None:
        lines = "".join(f"data: {line}\n" for line in data.split("\n"))
        await response.write(f"event: {event}\nid: {stamp}:{number}\n{lines}\n".encode())

    with suppress(ConnectionError):
        await response.prepare(request)
        if prediction.data_removed:
            await response.write(b":408: 408 Request Timeout\n\n")
            return response
        sent = 0
        while sent < prediction.steps or not prediction.ended:
            if sent < prediction.steps:
                await send("output", sent, prediction.script.tokens[sent])
                sent += 1
            else:
                await lifecycle.changed(prediction)
        if prediction.status == "failed":
            await send("error", sent, msgspec.json.encode({"detail": ERROR}).decode())
        await send(
            "done", sent + 1, msgspec.json.encode(REASONS.get(prediction.status, {"reason": "canceled"})).decode()
        )
    return response
