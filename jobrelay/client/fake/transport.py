"""Carries a client's requests to the fake's routes, in place of the network."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Iterator
from urllib.parse import unquote

import httpx
import msgspec

from jobrelay.client.fake.installation import Installation
from jobrelay.client.fake.routes import ROUTES, Pending, problem_of
from jobrelay.schemas.errors import JobrelayError, Refusal

PAUSE_SECONDS = 0.005


class _Body(httpx.SyncByteStream, httpx.AsyncByteStream):
    """Pauses without the lock, so that the test can finish a job from another thread or task meanwhile."""

    def __init__(self, relay: Installation, pending: Pending) -> None:
        self._relay = relay
        self._chunks = pending.chunks

    def _next(self) -> bytes | None:
        with self._relay.lock:
            self._relay.advance()
            return next(self._chunks, None)

    def __iter__(self) -> Iterator[bytes]:
        while (chunk := self._next()) is not None:
            yield chunk
            time.sleep(0 if chunk else PAUSE_SECONDS)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while (chunk := self._next()) is not None:
            yield chunk
            await asyncio.sleep(0 if chunk else PAUSE_SECONDS)


def respond(relay: Installation, request: httpx.Request) -> httpx.Response:
    line = f"{request.method} {request.url.raw_path.decode().partition('?')[0]}"
    for pattern, route in ROUTES.items():
        if found := re.fullmatch(pattern.replace("*", "([^/]+)"), line):
            try:
                with relay.lock:
                    relay.advance()
                    answer = route(relay, request, *map(unquote, found.groups()))
                    relay.advance()
            except Refusal as refusal:
                return httpx.Response(refusal.status, json=msgspec.structs.asdict(problem_of(refusal)) | refusal.extra)
            if isinstance(answer, Pending):
                return httpx.Response(200, headers={"content-type": answer.content_type}, stream=_Body(relay, answer))
            return httpx.Response(200, content=answer if isinstance(answer, bytes) else msgspec.json.encode(answer))
    raise JobrelayError(f"FakeRelay does not have {line}.")
