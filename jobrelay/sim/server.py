"""The loopback HTTP server under a simulator, and its log of calls."""

import os
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from jobrelay.schemas.errors import JobrelayError
from jobrelay.sim.faults import CallKind

HOST = "127.0.0.1"
BODY_BYTES_MAX = 128 * 1024 * 1024

Call = tuple[float, CallKind, int | None]


class NoReply(Exception):
    """Raised by a logged handler to close the connection without an answer."""


@asynccontextmanager
async def listening(routes: Iterable[web.RouteDef], port: int) -> AsyncIterator[str]:
    """Serve the routes, and give the server's URL."""
    app = web.Application(client_max_size=BODY_BYTES_MAX)
    app.add_routes(routes)
    # Some requests hang on purpose: they end when their caller leaves, and a stop does not wait for them.
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.05)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, HOST, port, backlog=2048).start()
        except OSError as error:
            cause = os.strerror(error.errno or 0)
            raise JobrelayError(f"The simulator cannot listen on port {port}: {cause}.") from None
        yield f"http://{HOST}:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


def logged(calls: list[Call], kind: CallKind, handler: Handler) -> Handler:
    """Log a call when it arrives, so that one that hangs shows, and add its status once it is answered."""

    async def handle(request: web.Request) -> web.StreamResponse:
        call: Call = (time.monotonic(), kind, None)
        position = len(calls)
        calls.append(call)
        try:
            response = await handler(request)
        except NoReply:
            hang_up(request)
            return web.Response()
        # The log's reader may have cleared it meanwhile.
        if position < len(calls) and calls[position] is call:
            calls[position] = (call[0], kind, response.status)
        return response

    return handle


def hang_up(request: web.Request) -> None:
    if request.transport:
        request.transport.close()


def json_response(body: object, status: int = 200, content_type: str = "application/json") -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type=content_type)
