"""A process's HTTP port: health, metrics, and the webhook receiver and the API, each only where its role runs."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable, Iterator

import orjson
import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from jobrelay.api.app import create_app
from jobrelay.api.assets import send_asset
from jobrelay.net import asgi
from jobrelay.net.asgi import Admission
from jobrelay.runtime import watchdog
from jobrelay.schemas.errors import JobrelayError, Refusal
from jobrelay.server.metrics import MetricsPage, counting_requests, counting_webhooks
from jobrelay.service.services import Services
from jobrelay.service.stats import Stats
from jobrelay.settings import Settings
from jobrelay.streams import receiver

# Longer than load balancers keep an idle connection, so that we are never the one to close it mid-request.
KEEP_ALIVE_SECONDS = 75
CLOSE_SECONDS = 10

Readiness = Callable[[], Awaitable[dict[str, str]]]


class Router:
    def __init__(
        self,
        api: ASGIApp | None,
        webhooks: ASGIApp | None,
        readiness: Readiness,
        settings: Settings,
        stats: Stats | None,
    ) -> None:
        # Each has its own room, so that callers who wait never cost a webhook.
        self._api = api and counting_requests(Admission(api, settings.limits))
        self._webhooks = webhooks and counting_webhooks(Admission(webhooks, settings.limits), settings.providers)
        self._readiness = readiness
        self._metrics = MetricsPage(settings, stats)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        if path == "/healthz":
            # A loop that dies ends the process, which leaves those that hang.
            if stuck := watchdog.stuck():
                return await asgi.respond(send, 503, orjson.dumps({"status": "stuck", "stuck": stuck}))
            return await asgi.respond(send, 200, b'{"status":"alive"}')
        if path == "/readyz":
            checks = await self._readiness()
            return await asgi.respond(send, 200 if set(checks.values()) <= {"ok"} else 503, orjson.dumps(checks))
        if path == "/metrics":
            return await self._metrics(scope, receive, send)
        role, app = ("receiver", self._webhooks) if path.startswith(receiver.PATH) else ("api", self._api)
        if app is None:
            return await asgi.refuse(send, Refusal(404, "role_not_here", f"This process does not run the {role} role."))
        return await app(scope, receive, send)


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=4096)
    except OSError as error:
        raise JobrelayError(
            f"Cannot listen on {host} port {port}: {error.strerror}. Choose another with --port."
        ) from None


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # The process stops all its loops together.


async def serve_http(app: ASGIApp, listener: socket.socket, stop: asyncio.Event) -> None:
    config = uvicorn.Config(
        app,
        http="httptools",
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        access_log=False,  # Webhook URLs and links hold tokens.
        proxy_headers=False,
        server_header=False,
        backlog=4096,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=CLOSE_SECONDS,
    )
    server = _Server(config)
    stopping = asyncio.create_task(stop.wait())
    stopping.add_done_callback(lambda _: setattr(server, "should_exit", True))
    try:
        await server.serve([listener])
    finally:
        stopping.cancel()


def caller_interfaces(services: Services) -> ASGIApp:
    # A tenth of a second to import, which other roles need not pay.
    from jobrelay.console.app import create_console
    from jobrelay.console.templating import ROOT

    api, console = create_app(services), create_console(services, send_asset)
    below_root = f"{ROOT}/"

    async def by_path(scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        await (console if path == ROOT or path.startswith(below_root) else api)(scope, receive, send)

    return by_path
