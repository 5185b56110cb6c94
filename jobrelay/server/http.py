"""Serves a process's HTTP port: health checks, metrics, and the receiver and the API where those roles run."""

import asyncio
import contextlib
import hmac
import ipaddress
import socket
import time
from collections.abc import Awaitable, Callable, Collection, Iterator
from functools import partial

import orjson
import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jobrelay.adapters import addresses
from jobrelay.api.app import create_app
from jobrelay.api.assets import send_asset
from jobrelay.api.cors import with_cors
from jobrelay.net import asgi
from jobrelay.net.asgi import Admission
from jobrelay.runtime import loops
from jobrelay.schemas.errors import JobrelayError, Refusal
from jobrelay.server.readiness import Readiness
from jobrelay.service.services import Services
from jobrelay.service.stats import Stats
from jobrelay.settings import Settings
from jobrelay.telemetry import metrics
from jobrelay.telemetry.gauges import Gauges

# This is longer than load balancers keep an idle connection, so we never close one that they are about to use.
KEEP_ALIVE_SECONDS = 75
CLOSE_SECONDS = 10

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"
# However often it is asked, a process reads the servers at most once in this time.
FRESH_SECONDS = 2

_PROXY_HEADERS = (b"forwarded", b"x-forwarded-for", b"x-real-ip")
_METHODS = frozenset(("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE"))


class Router:
    def __init__(
        self,
        api: ASGIApp | None,
        webhooks: ASGIApp | None,
        readiness: Readiness,
        settings: Settings,
        stats: Stats | None,
        providers: Collection[str],
    ) -> None:
        # Each has its own limit on requests, so API callers that wait cannot crowd out webhooks.
        # CORS is outside that limit, so that a page can read the refusal and try again.
        origins = settings.server.cors_origins
        self._api = api and _counting(with_cors(Admission(api, settings.limits), origins), _count_request)
        count_webhook = partial(_count_webhook, providers)
        self._webhooks = webhooks and _counting(Admission(webhooks, settings.limits), count_webhook)
        self._readiness = readiness
        self._metrics = MetricsPage(settings, stats)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        if path == "/healthz":
            # A loop that dies ends the process, so only loops that hang need to be reported here.
            if stuck := loops.stuck():
                return await asgi.respond(send, 503, orjson.dumps({"status": "stuck", "stuck": stuck}))
            return await asgi.respond(send, 200, b'{"status":"alive"}')
        if path == "/readyz":
            is_ready, verdicts = await self._readiness()
            return await asgi.respond(send, 200 if is_ready else 503, orjson.dumps(verdicts))
        if path == "/metrics":
            return await self._metrics(scope, receive, send)
        role, app = ("receiver", self._webhooks) if path.startswith(addresses.PATH) else ("api", self._api)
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
        yield  # uvicorn must not handle signals, because the process stops all its loops together.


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
    # The console takes a tenth of a second to import, which other roles need not pay.
    from jobrelay.console.app import create_console
    from jobrelay.console.templating import ROOT

    api, console = create_app(services), create_console(services, send_asset)
    below_root = f"{ROOT}/"

    async def by_path(scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"]
        await (console if path == ROOT or path.startswith(below_root) else api)(scope, receive, send)

    return by_path


class MetricsPage:
    """Serves `/metrics`. `stats` is None in a process that has no database."""

    def __init__(self, settings: Settings, stats: Stats | None) -> None:
        self._token = settings.telemetry.metrics_token
        self._stats = stats
        self._page: asyncio.Task[bytes] | None = None
        self._stale_at = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if refusal := self._refusal(scope):
            return await asgi.refuse(send, refusal)
        if self._page is None or (self._page.done() and time.monotonic() >= self._stale_at):
            self._page = asyncio.create_task(self._render())
        return await asgi.respond(send, 200, await asyncio.shield(self._page), CONTENT_TYPE)

    def _refusal(self, scope: Scope) -> Refusal | None:
        if self._token:
            scheme, _, given = (asgi.header(scope, b"authorization") or b"").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(given, self._token.get_secret_value().encode()):
                return Refusal(401, "token_invalid", "Send telemetry.metrics_token as `Authorization: Bearer <token>`.")
        elif _is_from_outside(scope):
            detail = "To read /metrics through a proxy or from a public address, set telemetry.metrics_token."
            return Refusal(403, "token_required", detail)
        return None

    async def _render(self) -> bytes:
        try:
            gauges = Gauges(await self._stats.snapshot()).render() if self._stats else b""
            return gauges + await asyncio.to_thread(metrics.render_counts)
        finally:
            self._stale_at = time.monotonic() + FRESH_SECONDS


def _is_from_outside(scope: Scope) -> bool:
    """Whether a request may be from the internet. A proxy's own address is private, so its headers count too."""
    if any(asgi.header(scope, name) is not None for name in _PROXY_HEADERS):
        return True
    return not scope.get("client") or ipaddress.ip_address(scope["client"][0]).is_global


def _counting(app: ASGIApp, count: Callable[[Scope, int], None]) -> ASGIApp:
    """Wrap an application, so that `count` gets the status of each answer."""

    def counted(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        def noting(message: Message) -> Awaitable[None]:
            if "status" in message:
                count(scope, message["status"])
            return send(message)

        return app(scope, receive, noting)

    return counted


def _count_webhook(providers: Collection[str], scope: Scope, status: int) -> None:
    name = scope["path"].removeprefix(addresses.PATH).partition("/")[0]
    metrics.webhooks(name if name in providers else "(unknown)", status).inc()


def _count_request(scope: Scope, status: int) -> None:
    # The router leaves the route's pattern in the scope. A create bypasses the router.
    route = "/v1/jobs" if scope["path"] == "/v1/jobs" else getattr(scope.get("route"), "path", "(none)")
    metrics.api_requests(scope["method"] if scope["method"] in _METHODS else "(other)", route, status).inc()
