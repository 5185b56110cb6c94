"""The transports that record and replay. They lie under every client of an adapter, whatever its kind."""

import zlib
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from urllib.parse import unquote

import httpx
import msgspec

from jobrelay.net.http import open_transport
from jobrelay.net.transport import PooledTransport
from jobrelay.recording.masking import MASK, Masker
from jobrelay.recording.records import Exchange, Message, Step

# This much of a file is enough to tell its type.
FILE_START_BYTES = 4096


@contextmanager
def transports_from(factory: Callable[..., httpx.AsyncBaseTransport]) -> Iterator[None]:
    before = open_transport.set(factory)
    try:
        yield
    finally:
        open_transport.reset(before)


def _exchange_for(request: httpx.Request) -> Exchange:
    content = b"".join(request.stream) if isinstance(request.stream, httpx.SyncByteStream) else b""
    size = int(request.headers.get("content-length", len(content)))
    return Exchange(request.method, str(request.url), Message(dict(request.headers), size=size).keep(content))


class Recorder:
    """Adds each exchange to `step`."""

    def __init__(self) -> None:
        self.step = Step("create")

    def transport(self, *, public_only: bool, silence_seconds: float) -> httpx.AsyncBaseTransport:
        return _Recording(self, PooledTransport(public_only=public_only, silence_seconds=silence_seconds))


class _Recording(httpx.AsyncBaseTransport):
    def __init__(self, recorder: Recorder, inner: httpx.AsyncBaseTransport) -> None:
        self._recorder = recorder
        self._inner = inner

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        step, exchange = self._recorder.step, _exchange_for(request)
        step.exchanges.append(exchange)
        with _noting_failure(exchange):
            response = await self._inner.handle_async_request(request)
        exchange.status, exchange.reply = response.status_code, Message(dict(response.headers))
        bytes_max = FILE_START_BYTES if (step.kind, request.method) == ("file", "GET") else None
        body = _RecordedBody(response, exchange, exchange.reply, bytes_max)
        return httpx.Response(response.status_code, headers=response.headers, stream=body)

    async def aclose(self) -> None:
        await self._inner.aclose()


@contextmanager
def _noting_failure(exchange: Exchange) -> Iterator[None]:
    try:
        yield
    except GeneratorExit:
        raise  # The reader has seen enough.
    except BaseException as error:  # A timeout arrives as a cancellation.
        exchange.failure = str(error) or "the wait for it ended"
        exchange.was_sent = not isinstance(error, httpx.ConnectError)
        raise


class _RecordedBody(httpx.AsyncByteStream):
    def __init__(self, response: httpx.Response, exchange: Exchange, reply: Message, bytes_max: int | None) -> None:
        self._response = response
        self._exchange = exchange
        self._reply = reply
        self._bytes_max = bytes_max
        self._kept = bytearray()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        with _noting_failure(self._exchange):
            async for chunk in self._response.aiter_raw():
                self._reply.size += len(chunk)
                self._kept += chunk if self._bytes_max is None else chunk[: self._bytes_max - len(self._kept)]
                yield chunk

    async def aclose(self) -> None:
        self._reply.keep(bytes(self._kept))
        await self._response.aclose()


class Player(httpx.AsyncBaseTransport):
    """Answers from a recording, and opens no connection. `problems` says where the requests differ from it."""

    def __init__(self, steps: list[Step], masker: Masker) -> None:
        self.problems: list[str] = []
        self._masker = masker
        self._unused: list[Exchange] = []
        self._compares_bodies = True
        # A token is fetched whenever the last one is old, so such a call may come in any step, or in none.
        self._logins = [it for step in steps for it in step.exchanges if _gives_token(it)]

    def begin(self, exchanges: list[Exchange], *, compares_bodies: bool) -> None:
        self.problems, self._compares_bodies = [], compares_bodies
        self._unused = [it for it in exchanges if it not in self._logins]

    def end(self) -> list[str]:
        return [*self.problems, *(f"no longer sends {it.method} {it.url}" for it in self._unused)]

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        sent = self._masker.step(Step("read", exchanges=[_exchange_for(request)])).exchanges[0]
        address = (sent.method, unquote(sent.url))
        recorded = next((it for it in (*self._unused, *self._logins) if (it.method, unquote(it.url)) == address), None)
        if recorded is None:
            self.problems.append(f"sends {sent.method} {sent.url}, which was not recorded")
            raise httpx.ConnectError("the recording has no such request")
        if recorded in self._unused:
            self._unused.remove(recorded)
            self._compare(sent, recorded.request)
        if recorded.failure or recorded.reply is None or recorded.status is None:
            raise (httpx.ReadError if recorded.was_sent else httpx.ConnectError)(recorded.failure or "no reply")
        return _response(recorded.status, recorded.reply)

    def _compare(self, sent: Exchange, recorded: Message) -> None:
        """Only the names of headers are compared, because their values may hold a time or a random boundary."""
        if names := sorted(sent.request.headers.keys() ^ recorded.headers.keys()):
            self.problems.append(f"{sent.method} {sent.url} differs in the headers {', '.join(names)}")
        if self._compares_bodies and _value_of(sent.request.body) != _value_of(recorded.body):
            self.problems.append(f"{sent.method} {sent.url} has another body: {sent.request.body[:1000]}")


def _response(status: int, reply: Message) -> httpx.Response:
    """Masking and cutting change a body's length, and the start of a compressed file is no whole stream."""
    headers, content = {name: it for name, it in reply.headers.items() if name != "content-length"}, reply.content
    if "content-encoding" in headers:
        with suppress(zlib.error):
            content = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(content, FILE_START_BYTES)
            del headers["content-encoding"]
    encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
    return httpx.Response(status, headers=encoded, stream=httpx.ByteStream(content))


def _value_of(body: str) -> object:
    try:
        return msgspec.json.decode(body)
    except (msgspec.DecodeError, RecursionError):
        return body


def _gives_token(exchange: Exchange) -> bool:
    reply = _value_of(exchange.reply.body) if exchange.reply and MASK in exchange.reply.body else None
    return isinstance(reply, dict) and (reply.get("access_token") == MASK or "token_type" in reply)
