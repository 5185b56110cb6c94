"""Takes one job's webhooks on the port that `public_url` leads to. It answers at once, and the run reads them later."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from aiohttp import web

from jobrelay.recording.records import Exchange, Message


@asynccontextmanager
async def taking_webhooks(
    listener: socket.socket, bytes_max: int, is_ours: Callable[[str, bytes], bool], arrived: asyncio.Queue[Exchange]
) -> AsyncIterator[None]:
    async def take(request: web.Request) -> web.Response:
        body = await request.read()
        if not is_ours(request.path, body):
            # The provider then sends it again, when the installation that it was meant for may be back.
            return web.Response(status=503)
        headers = {name.decode("latin-1").lower(): value.decode("latin-1") for name, value in request.raw_headers}
        arrived.put_nowait(Exchange("POST", request.path, Message(headers, size=len(body)).keep(body), 200))
        return web.Response()

    app = web.Application(client_max_size=bytes_max)
    app.router.add_post("/{path:.*}", take)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        yield
    finally:
        await runner.cleanup()
