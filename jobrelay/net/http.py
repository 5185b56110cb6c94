"""The HTTP client for every call to a provider, a file host or a callback URL.

It checks the host of each URL and of each redirect. Unless the operator named the host in full, the address is checked
too, at the moment of connecting, so a DNS answer that changes after the first check cannot lead to a private address.

It also decides whether a failed call may have reached the other side. `NotSent` means that no connection opened, so a
paid create is safe to send again. Any other `CallFailed` leaves the outcome unknown.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from contextvars import ContextVar
from email.utils import parsedate_to_datetime
from time import time
from typing import NamedTuple
from urllib.parse import urljoin

from yarl import URL

from jobrelay.net.hosts import HostRules
from jobrelay.net.sse import ServerEvent, server_events
from jobrelay.net.transport import (
    NotConnected,
    PooledTransport,
    PrivateAddress,
    Request,
    Response,
    Transport,
    TransportError,
)
from jobrelay.net.urls import host_in, parse_url
from jobrelay.schemas.errors import JobrelayError, Refusal, Unavailable

REDIRECTS_MAX = 5
UPLOAD_BYTES_PER_SECOND_MIN = 256 * 1024
_REDIRECTS = (301, 302, 303, 307, 308)
_ALWAYS = {"user-agent": "jobrelay", "accept-encoding": "identity"}
_MAY_BE_PRIVATE = (401, 403, 404)

# Makes each client's transport, at its first call. `jobrelay providers try` sets this to record or replay every call.
open_transport = ContextVar[Callable[..., Transport]]("open_transport", default=PooledTransport)


class CallFailed(JobrelayError):
    """The call failed, and the other side may have acted on it."""


class NotSent(CallFailed):
    """The call failed before any of it reached the other side."""


class HostRefused(NotSent):
    def __init__(self, host: str, why: str) -> None:
        super().__init__(f"{host[:255]!r} {why}")


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes


class BodyUnavailable(Unavailable):
    """A body's source failed before its last byte, so the other side has no whole request to act on."""


class Upload:
    """A request body that is read as it is sent."""

    def __init__(self, chunks: AsyncIterator[bytes], size: int) -> None:
        self._chunks = chunks
        self.size = size
        self.failure: BodyUnavailable | Refusal | None = None  # aiohttp reports it only as a broken connection.

    async def __aiter__(self) -> AsyncIterator[bytes]:
        left = self.size
        try:
            async for chunk in self._chunks:
                left -= len(chunk)
                yield chunk
        except (Unavailable, Refusal) as error:
            if left > 0:
                self.failure = BodyUnavailable(str(error)) if isinstance(error, Unavailable) else error
                raise


def same_origin(url: str, other: str) -> bool:
    try:
        one, two = parse_url(url), parse_url(other)
    except ValueError:
        return False
    return (one.scheme, one.raw_host, one.port) == (two.scheme, two.raw_host, two.port)


def retry_after_seconds(headers: Mapping[str, str]) -> float | None:
    """`Retry-After` is a number of seconds or a date."""
    value = headers.get("retry-after", "").strip()
    try:
        return float(value) if value[:1].isdigit() else max(0, parsedate_to_datetime(value).timestamp() - time())
    except (ValueError, OverflowError):
        return None


class GuardedClient:
    def __init__(self, hosts: HostRules, timeout_seconds: float) -> None:
        self._hosts = hosts
        self.timeout_seconds = timeout_seconds
        self._transports: dict[bool, Transport] = {}
        # If a download is refused, this may give the headers with which to ask for its URL again.
        self.unlock: Callable[[str], Awaitable[Mapping[str, str]]] | None = None

    def check(self, url: str) -> URL:
        try:
            parsed = parse_url(url)
        except ValueError:
            raise HostRefused("?", "is in a URL that is not valid") from None
        host = host_in(parsed)
        if parsed.scheme in ("http", "https") and self._hosts.allows(host):
            return parsed
        if not self._hosts.any_https:
            raise HostRefused(host, "is not an allowed host")
        if parsed.scheme != "https" or not host:
            raise HostRefused(host, "is not a known host, and the link is not HTTPS")
        return parsed

    async def call(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        content: bytes | Upload | None = None,
        *,
        bytes_max: int | None,
    ) -> Reply:
        """Make one call within the time limit. It follows no redirect, and reads no body if `bytes_max` is None."""
        target, seconds = self.check(url), self.timeout_seconds
        if isinstance(content, Upload):
            headers = {**headers, "Content-Length": str(content.size)}
            seconds += content.size // UPLOAD_BYTES_PER_SECOND_MIN
        try:
            async with asyncio.timeout(seconds):
                response = await self._send(method, target, headers, content)
                try:
                    body = b"" if bytes_max is None else await self._read(response, bytes_max)
                finally:
                    response.close()
        except TimeoutError:
            raise CallFailed(f"{target.host}: no whole reply in {seconds:g} seconds") from None
        return Reply(response.status, response.headers, body)

    async def _read(self, response: Response, bytes_max: int) -> bytes:
        body = bytearray()
        async for chunk in self.chunks(response):
            body += chunk
            if len(body) > bytes_max:
                raise CallFailed(
                    f"The reply is over {bytes_max} bytes. One about a job may have twice limits.body_bytes_max."
                )
        return bytes(body)

    @asynccontextmanager
    async def download(
        self, url: str, headers: Mapping[str, str], key_headers: Mapping[str, str] | None = None
    ) -> AsyncIterator[Response]:
        """Make a GET that follows redirects. `key_headers` are sent only to the first URL's origin."""
        target = self.check(url)
        for _ in range(REDIRECTS_MAX + 1):
            keys = key_headers if key_headers and same_origin(str(target), url) else {}
            response = await self._get(target, {**headers, **keys})
            if self.unlock and response.status in _MAY_BE_PRIVATE:
                response.close()
                if token := await self.unlock(str(target)):
                    response = await self._get(target, {**headers, **token})
            try:
                if response.status not in _REDIRECTS or "location" not in response.headers:
                    yield response
                    return
            finally:
                response.close()
            try:
                target = self.check(urljoin(str(target), response.headers["location"]))
            except ValueError:
                raise CallFailed(f"{target.host}: it redirects to a URL that is not valid") from None
        raise CallFailed(f"{target.host}: more than {REDIRECTS_MAX} redirects")

    async def events(
        self, url: str, headers: Mapping[str, str] | None = None, key_headers: Mapping[str, str] | None = None
    ) -> AsyncGenerator[ServerEvent]:
        """Follow a stream of server-sent events."""
        async with self.download(url, {"accept": "text/event-stream", **(headers or {})}, key_headers) as response:
            if "text/event-stream" not in response.headers.get("content-type", ""):
                raise CallFailed(f"{self.check(url).host} answered {response.status}, and not with a stream of events")
            async for event in server_events(self.chunks(response)):
                yield event

    async def _get(self, target: URL, headers: Mapping[str, str]) -> Response:
        try:
            async with asyncio.timeout(self.timeout_seconds):
                return await self._send("GET", target, headers, None)
        except TimeoutError:
            raise CallFailed(f"{target.host}: no reply in {self.timeout_seconds:g} seconds") from None

    @staticmethod
    async def chunks(response: Response) -> AsyncIterator[bytes]:
        """Stream the body as it was sent, without decompressing it."""
        try:
            while chunk := await response.read():
                yield chunk
        except TransportError as error:
            raise CallFailed(f"while reading the reply, {error}") from None

    async def _send(
        self, method: str, url: URL, headers: Mapping[str, str], content: bytes | Upload | None
    ) -> Response:
        host = host_in(url)
        public_only = not self._hosts.may_be_private(host)
        transport = self._transports.get(public_only)
        if transport is None:
            transport = open_transport.get()(public_only=public_only, silence_seconds=self.timeout_seconds)
            self._transports[public_only] = transport
        sent = _ALWAYS | {name.lower(): value for name, value in headers.items()}
        try:
            return await transport.send(Request(method, url, sent, content))
        except PrivateAddress:
            raise HostRefused(host, "has a private address, and is not named in full among the allowed hosts") from None
        except NotConnected as error:
            raise NotSent(f"{host}: {error}") from None
        except TransportError as error:
            if isinstance(content, Upload) and content.failure:
                raise content.failure from None
            raise CallFailed(f"{host}: {error}") from None

    async def close(self) -> None:
        for transport in self._transports.values():
            await transport.close()
