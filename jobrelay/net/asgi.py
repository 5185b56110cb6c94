"""Admitting requests, reading bodies and writing errors, the same way for the API and the webhook receiver."""

import asyncio
from collections.abc import Sequence
from http import HTTPStatus

import orjson
from msgspec.structs import asdict
from starlette.types import ASGIApp, Receive, Scope, Send

from jobrelay.net.tokens import without_issued_secrets
from jobrelay.schemas.errors import Refusal, Unavailable
from jobrelay.schemas.text import clean_message, nests_deeper_than
from jobrelay.schemas.views import Problem
from jobrelay.settings import LimitSettings

PROBLEM_TYPE = b"application/problem+json"
# In a scope: what to tell of the bytes held so far. It raises `Unavailable` when there is no room for them.
HOLD_BODY = "jobrelay.hold_body"
BODY_SECONDS = 120
_PROBLEM_HEADERS = {401: [(b"www-authenticate", b"Bearer")], 503: [(b"retry-after", b"2")]}


def header(scope: Scope, name: bytes) -> bytes | None:
    for key, value in scope["headers"]:
        if key == name:
            return bytes(value)
    return None


async def read_body(scope: Scope, receive: Receive, bytes_max: int) -> bytes:
    try:
        async with asyncio.timeout(BODY_SECONDS):
            return await _read_body(scope, receive, bytes_max)
    except TimeoutError:
        raise Refusal(408, "body_too_slow", f"The body did not arrive within {BODY_SECONDS} seconds.") from None


async def _read_body(scope: Scope, receive: Receive, bytes_max: int) -> bytes:
    size = int(header(scope, b"content-length") or 0)
    chunks: list[bytes] = []
    received = 0
    while size <= bytes_max:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise Refusal(400, "body_cut_short", "The connection closed before the body was whole.")
        chunks.append(message.get("body", b""))
        received += len(chunks[-1])
        size = max(size, received)
        if size <= bytes_max:
            scope[HOLD_BODY](received)
            if not message.get("more_body"):
                return b"".join(chunks)
    raise Refusal(413, "body_too_large", f"The body is over limits.body_bytes_max ({bytes_max} bytes).")


def check_depth(body: bytes, limits: LimitSettings) -> None:
    if nests_deeper_than(body, limits.json_depth_max):
        raise Refusal(
            400,
            "json_too_deep",
            f"The JSON nests deeper than limits.json_depth_max ({limits.json_depth_max}).",
        )


async def respond(
    send: Send,
    status: int,
    body: bytes,
    content_type: bytes = b"application/json",
    headers: Sequence[tuple[bytes, bytes]] = (),
) -> None:
    head = [(b"content-length", b"%d" % len(body)), *headers]
    if body:
        head.append((b"content-type", content_type))
    await send({"type": "http.response.start", "status": status, "headers": head})
    await send({"type": "http.response.body", "body": body})


def problem(error: Refusal | Unavailable) -> tuple[int, bytes, list[tuple[bytes, bytes]]]:
    """Status, body and extra headers."""
    if isinstance(error, Refusal):
        # It may quote the request's path or body, and callers log what they are told.
        status, code, detail = error.status, error.code, without_issued_secrets(str(error))
    else:
        status, code, detail = 503, "unavailable", f"{error.summary}. Send the same request again."
    body = asdict(Problem("about:blank", HTTPStatus(status).phrase, status, code, clean_message(detail)))
    extra = error.extra if isinstance(error, Refusal) else {}
    return status, orjson.dumps(body | extra), _PROBLEM_HEADERS.get(status, [])


async def refuse(send: Send, error: Refusal | Unavailable) -> None:
    status, body, headers = problem(error)
    await respond(send, status, body, PROBLEM_TYPE, headers)


# The count of requests already bounds small bodies, so a flood of big ones cannot shut them out.
SMALL_BODY_BYTES = 16 * 1024


class Admission:
    """Refuses requests beyond what a process can hold, so that overload costs retries rather than memory."""

    def __init__(self, app: ASGIApp, limits: LimitSettings) -> None:
        self._app = app
        self._requests_max = limits.requests_max
        self._bytes_max = max(limits.buffered_bytes_max, limits.body_bytes_max)
        self._requests = 0
        self._bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._requests >= self._requests_max:
            return await refuse(send, _overloaded(f"limits.requests_max ({self._requests_max})"))
        held = 0

        def hold(body_bytes: int) -> None:
            nonlocal held
            if body_bytes > SMALL_BODY_BYTES:
                if self._bytes - held + body_bytes > self._bytes_max:
                    raise _overloaded(f"limits.buffered_bytes_max ({self._bytes_max} bytes)")
                self._bytes += body_bytes - held
                held = body_bytes

        scope[HOLD_BODY] = hold
        self._requests += 1
        try:
            return await self._app(scope, receive, send)
        finally:
            self._requests -= 1
            self._bytes -= held


def _overloaded(limit: str) -> Unavailable:
    return Unavailable(f"This process is overloaded, at {limit}")
