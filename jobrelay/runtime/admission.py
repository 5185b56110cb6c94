"""Refuses requests beyond what a process can hold, so that overload costs retries rather than memory."""

from starlette.types import ASGIApp, Receive, Scope, Send

from jobrelay.runtime import asgi
from jobrelay.schemas.errors import Unavailable
from jobrelay.schemas.settings import LimitSettings

# The count of requests already bounds small bodies, so a flood of big ones cannot shut them out.
SMALL_BODY_BYTES = 16 * 1024


class Admission:
    def __init__(self, app: ASGIApp, limits: LimitSettings) -> None:
        self._app = app
        self._requests_max = limits.requests_max
        self._bytes_max = max(limits.buffered_bytes_max, limits.body_bytes_max)
        self._requests = 0
        self._bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._requests >= self._requests_max:
            return await asgi.refuse(send, _overloaded(f"limits.requests_max ({self._requests_max})"))
        held = 0

        def hold(body_bytes: int) -> None:
            nonlocal held
            if body_bytes > SMALL_BODY_BYTES:
                if self._bytes - held + body_bytes > self._bytes_max:
                    raise _overloaded(f"limits.buffered_bytes_max ({self._bytes_max} bytes)")
                self._bytes += body_bytes - held
                held = body_bytes

        scope[asgi.HOLD_BODY] = hold
        self._requests += 1
        try:
            return await self._app(scope, receive, send)
        finally:
            self._requests -= 1
            self._bytes -= held


def _overloaded(limit: str) -> Unavailable:
    return Unavailable(f"This process is overloaded, at {limit}")
