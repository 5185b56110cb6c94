"""`/metrics`, and the counting of the requests on this port."""

import asyncio
import hmac
import ipaddress
import time
from collections.abc import Awaitable, Collection

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jobrelay.net import asgi
from jobrelay.schemas.errors import Refusal
from jobrelay.service.stats import Stats
from jobrelay.settings import Settings
from jobrelay.streams import receiver
from jobrelay.telemetry import metrics
from jobrelay.telemetry.gauges import Gauges

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"
# However often it is asked, a process reads the servers at most once in this time.
FRESH_SECONDS = 2

_PROXY_HEADERS = (b"forwarded", b"x-forwarded-for", b"x-real-ip")
_METHODS = frozenset(("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE"))


class MetricsPage:
    """`stats` is None in a process that has no database."""

    def __init__(self, settings: Settings, stats: Stats | None) -> None:
        self._token = settings.telemetry.metrics_token
        self._stats = stats
        self._page: asyncio.Task[bytes] | None = None
        self._stale_at = 0.0
        metrics.start_at_zero(settings.providers)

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
    """Providers reach this port too, through a tunnel or load balancer whose own address is private."""
    if any(asgi.header(scope, name) is not None for name in _PROXY_HEADERS):
        return True
    return not scope.get("client") or ipaddress.ip_address(scope["client"][0]).is_global


def counting_webhooks(app: ASGIApp, providers: Collection[str]) -> ASGIApp:
    def counted(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        def noting(message: Message) -> Awaitable[None]:
            if "status" in message:
                name = scope["path"].removeprefix(receiver.PATH).partition("/")[0]
                provider = name if name in providers else "(unknown)"
                metrics.webhooks(provider, message["status"]).inc()
            return send(message)

        return app(scope, receive, noting)

    return counted


def counting_requests(app: ASGIApp) -> ASGIApp:
    def counted(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        def noting(message: Message) -> Awaitable[None]:
            if "status" in message:
                method = scope["method"] if scope["method"] in _METHODS else "(other)"
                # The router leaves the route's pattern in the scope. A create bypasses the router.
                route = "/v1/jobs" if scope["path"] == "/v1/jobs" else getattr(scope.get("route"), "path", "(none)")
                metrics.api_requests(method, route, message["status"]).inc()
            return send(message)

        return app(scope, receive, noting)

    return counted
