"""The transports that record and replay. They lie under every client of an adapter, whatever its kind."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from urllib.parse import unquote

import msgspec
from multidict import CIMultiDict

from jobrelay.net.http import open_transport
from jobrelay.net.transport import NotConnected, PooledTransport, Request, Response, Transport, TransportError
from jobrelay.recording.masking import MASK, Masker
from jobrelay.recording.records import Exchange, Message, Step

# This much of a file is enough to tell its type.
FILE_START_BYTES = 4096


@contextmanager
def transports_from(factory: Callable[..., Transport]) -> Iterator[None]:
    before = open_transport.set(factory)
    try:
        yield
    finally:
        open_transport.reset(before)


def _exchange_for(request: Request) -> Exchange:
    content = request.body if isinstance(request.body, bytes) else b""
    size = int(request.headers.get("content-length", len(content)))
    return Exchange(request.method, str(request.url), Message(dict(request.headers), size=size).keep(content))


class Recorder:
    """Adds each exchange to `step`."""

    def __init__(self) -> None:
        self.step = Step("create")

    def transport(self, *, public_only: bool, silence_seconds: float) -> Transport:
        return _Recording(self, PooledTransport(public_only=public_only, silence_seconds=silence_seconds))


class _Recording:
    def __init__(self, recorder: Recorder, inner: Transport) -> None:
        self._recorder = recorder
        self._inner = inner

    async def send(self, request: Request) -> Response:
        step, exchange = self._recorder.step, _exchange_for(request)
        step.exchanges.append(exchange)
        with _noting_failure(exchange):
            response = await self._inner.send(request)
        exchange.status, exchange.reply = response.status, Message(dict(response.headers))
        bytes_max = FILE_START_BYTES if (step.kind, request.method) == ("file", "GET") else None
        return _RecordedResponse(response, exchange, exchange.reply, bytes_max)

    async def close(self) -> None:
        await self._inner.close()


@contextmanager
def _noting_failure(exchange: Exchange) -> Iterator[None]:
    try:
        yield
    except BaseException as error:  # A timeout arrives as a cancellation.
        exchange.failure = str(error) or "the wait for it ended"
        exchange.was_sent = not isinstance(error, NotConnected)
        raise


class _RecordedResponse:
    def __init__(self, response: Response, exchange: Exchange, reply: Message, bytes_max: int | None) -> None:
        self.status, self.headers = response.status, response.headers
        self._response = response
        self._exchange = exchange
        self._reply = reply
        self._bytes_max = bytes_max
        self._kept = bytearray()

    async def read(self) -> bytes:
        with _noting_failure(self._exchange):
            chunk = await self._response.read()
        self._reply.size += len(chunk)
        self._kept += chunk if self._bytes_max is None else chunk[: self._bytes_max - len(self._kept)]
        return chunk

    def close(self) -> None:
        self._reply.keep(bytes(self._kept))
        self._response.close()


class Player:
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

    async def send(self, request: Request) -> Response:
        sent = self._masker.step(Step("read", exchanges=[_exchange_for(request)])).exchanges[0]
        address = (sent.method, unquote(sent.url))
        recorded = next((it for it in (*self._unused, *self._logins) if (it.method, unquote(it.url)) == address), None)
        if recorded is None:
            self.problems.append(f"sends {sent.method} {sent.url}, which was not recorded")
            raise NotConnected("the recording has no such request")
        if recorded in self._unused:
            self._unused.remove(recorded)
            self._compare(sent, recorded.request)
        if recorded.failure or recorded.reply is None or recorded.status is None:
            raise (TransportError if recorded.was_sent else NotConnected)(recorded.failure or "no reply")
        return _PlayedResponse(recorded.status, recorded.reply)

    async def close(self) -> None:
        pass

    def _compare(self, sent: Exchange, recorded: Message) -> None:
        """Only the names of headers are compared, because their values may hold a time or a random boundary."""
        if names := sorted(sent.request.headers.keys() ^ recorded.headers.keys()):
            self.problems.append(f"{sent.method} {sent.url} differs in the headers {', '.join(names)}")
        if self._compares_bodies and _value_of(sent.request.body) != _value_of(recorded.body):
            self.problems.append(f"{sent.method} {sent.url} has another body: {sent.request.body[:1000]}")


class _PlayedResponse:
    """Masking and cutting change a body's length, and the start of a compressed file is no whole stream."""

    def __init__(self, status: int, reply: Message) -> None:
        headers, self._content = CIMultiDict(reply.headers), reply.content
        headers.pop("content-length", None)
        if "content-encoding" in headers:
            with suppress(zlib.error):
                self._content = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(self._content, FILE_START_BYTES)
                del headers["content-encoding"]
        self.status = status
        self.headers: Mapping[str, str] = headers

    async def read(self) -> bytes:
        content, self._content = self._content, b""
        return content

    def close(self) -> None:
        pass


def _value_of(body: str) -> object:
    try:
        return msgspec.json.decode(body)
    except (msgspec.DecodeError, RecursionError):
        return body


def _gives_token(exchange: Exchange) -> bool:
    reply = _value_of(exchange.reply.body) if exchange.reply and MASK in exchange.reply.body else None
    return isinstance(reply, dict) and (reply.get("access_token") == MASK or "token_type" in reply)
