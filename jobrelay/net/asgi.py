"""Admitting requests, reading bodies and writing errors, the same way for the API and the webhook receiver."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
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
PLACE = "jobrelay.place"  # In a scope: what `Admission` has given the request.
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
            scope[PLACE].hold(received)
            if not message.get("more_body"):
                return b"".join(chunks)
    raise Refusal(413, "body_too_large", f"The body is over limits.body_bytes_max ({bytes_max} bytes).")


def release_body(scope: Scope) -> None:
    """Call before a wait, once nothing refers to the body any more."""
    scope[PLACE].hold(0)


def charge_to(scope: Scope, tenant: str) -> None:
    """Count the request as this tenant's, before its body is read. Raises `Unavailable` if the tenant has its share."""
    scope[PLACE].charge_to(tenant)


@contextmanager
def watching_for_disconnect(receive: Receive) -> Iterator[asyncio.Future[None]]:
    """A future that is done once the caller has left. The body must have been read."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    watching = asyncio.create_task(watch())
    try:
        yield watching
    finally:
        watching.cancel()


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


def problem_of(error: Refusal | Unavailable) -> Problem:
    if isinstance(error, Refusal):
        # It may quote the request's path or body, and callers log what they are told.
        status, code, detail = error.status, error.code, without_issued_secrets(str(error))
    else:
        status, code, detail = 503, "unavailable", f"{error.summary}. Send the same request again."
    return Problem("about:blank", HTTPStatus(status).phrase, status, code, clean_message(detail))


def problem(error: Refusal | Unavailable) -> tuple[int, bytes, list[tuple[bytes, bytes]]]:
    """Status, body and extra headers."""
    body, extra = problem_of(error), error.extra if isinstance(error, Refusal) else {}
    return body.status, orjson.dumps(asdict(body) | extra), _PROBLEM_HEADERS.get(body.status, [])


async def refuse(send: Send, error: Refusal | Unavailable) -> None:
    status, body, headers = problem(error)
    await respond(send, status, body, PROBLEM_TYPE, headers)


# The count of requests already bounds small bodies, so a flood of big ones cannot shut them out.
SMALL_BODY_BYTES = 16 * 1024
# A tenant gets no more once it has this many times what is still free. Alone, it gets four fifths.
SHARE_OF_FREE = 4


class _Budget:
    """A limit that tenants share. None stands for callers that are not known yet."""

    def __init__(self, size: int, name: str) -> None:
        self._free = size
        self._name = name
        self._held = Counter[str | None]()

    def change(self, tenant: str | None, had: int, wanted: int) -> None:
        """Change one request's part from `had` to `wanted`. Raises `Unavailable` if there is no room for more."""
        free, beside = self._free + had - wanted, self._held[tenant] - had
        if wanted > had and free < 0:
            raise _overloaded(self._name)
        # Unknown callers may all be this tenant, in a burst that should get its share and not be refused whole.
        if wanted > had and tenant is not None and beside > SHARE_OF_FREE * (free + self._held[None]):
            raise _overloaded(f"this tenant's share of {self._name}")
        self._free, self._held[tenant] = free, beside + wanted


class _Place:
    """What one request holds of the budgets."""

    def __init__(self, requests: _Budget, body_bytes: _Budget) -> None:
        requests.change(None, 0, 1)
        self._requests = requests
        self._bytes = body_bytes
        self._tenant: str | None = None
        self._held = 0

    def charge_to(self, tenant: str) -> None:
        if self._tenant is None:
            self._requests.change(None, 1, 0)
            try:
                self._requests.change(tenant, 0, 1)
            except Unavailable:
                self._requests.change(None, 0, 1)
                raise
            self._tenant = tenant

    def hold(self, body_bytes: int) -> None:
        wanted = body_bytes if body_bytes > SMALL_BODY_BYTES else 0
        if wanted != self._held:
            self._bytes.change(self._tenant, self._held, wanted)
            self._held = wanted

    def leave(self) -> None:
        self.hold(0)
        self._requests.change(self._tenant, 1, 0)


class Admission:
    """Refuses requests beyond what a process can hold, so that overload costs retries rather than memory."""

    def __init__(self, app: ASGIApp, limits: LimitSettings) -> None:
        self._app = app
        bytes_max = max(limits.buffered_bytes_max, limits.body_bytes_max)
        self._requests = _Budget(limits.requests_max, f"limits.requests_max ({limits.requests_max})")
        self._bytes = _Budget(bytes_max, f"limits.buffered_bytes_max ({bytes_max} bytes)")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            place = scope[PLACE] = _Place(self._requests, self._bytes)
        except Unavailable as error:
            return await refuse(send, error)
        try:
            return await self._app(scope, receive, send)
        finally:
            place.leave()


def _overloaded(limit: str) -> Unavailable:
    return Unavailable(f"This process is overloaded, at {limit}")
