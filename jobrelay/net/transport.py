"""Sends one request on aiohttp's connection pool. A recording can stand in for it.

`NotConnected` is raised only where no connection opened, so it proves that nothing was sent.
"""

import socket
import sys
from collections.abc import AsyncIterable, Mapping
from functools import partial
from typing import NamedTuple, Protocol

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from jobrelay.net.hosts import is_public

CONNECT_SECONDS = 10
# This is shorter than servers keep an idle connection. A request sent on one that is closing would have an unknown
# outcome.
KEEP_ALIVE_SECONDS = 4


class TransportError(Exception):
    """The exchange broke off. The message never quotes the URL, whose query may be a credential."""


class NotConnected(TransportError):
    pass


class PrivateAddress(NotConnected):
    pass


class Request(NamedTuple):
    method: str
    url: URL
    headers: Mapping[str, str]
    body: bytes | AsyncIterable[bytes] | None


class Response(Protocol):
    status: int
    headers: Mapping[str, str]  # Any case finds a name. The values of a repeated one are joined with commas.

    async def read(self) -> bytes:
        """The next piece of the body as it was sent, which is empty at the end."""

    def close(self) -> None: ...


class Transport(Protocol):
    async def send(self, request: Request) -> Response: ...

    async def close(self) -> None: ...


class _Refused(OSError):
    pass


def _open_socket(address: aiohttp.AddrInfoType, *, public_only: bool, silence_seconds: float) -> socket.socket:
    """Check the exact address that is about to be connected to, so that a changing DNS answer cannot slip past."""
    family, kind, protocol, _, target = address
    if public_only and not is_public(target[0]):
        raise _Refused("private address")
    opened = socket.socket(family, kind, protocol)
    if sys.platform == "linux":
        # The kernel otherwise resends a request for minutes after its socket is closed, or its process killed. A create
        # could then land after the provider's list has proved it absent.
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(silence_seconds * 1000))
    return opened


def _translate(error: Exception) -> TransportError:
    if isinstance(error, aiohttp.ClientConnectorError):
        if isinstance(error.os_error, _Refused):
            return PrivateAddress("it has a private address")
        return NotConnected(f"cannot connect ({error.os_error.strerror or error.os_error})")
    if isinstance(error, aiohttp.ConnectionTimeoutError):
        return NotConnected("cannot connect (timed out)")
    if isinstance(error, aiohttp.InvalidURL):
        return NotConnected("the URL is not valid")
    if isinstance(error, TimeoutError):
        return TransportError("it stopped answering")
    return TransportError(f"the connection broke ({type(error).__name__})")


async def _send_once(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
    """aiohttp repeats a PUT or DELETE after these two errors, and a provider may act on both copies."""
    try:
        return await send(request)
    except aiohttp.ClientConnectorError:
        raise
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
        raise _translate(error) from None


def _text(value: bytes) -> str:
    """aiohttp's own decoding leaves surrogates for bytes that are not UTF-8, and those cannot be stored."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.decode("latin-1")


class _PooledResponse:
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        headers: CIMultiDict[str] = CIMultiDict()
        for raw_name, raw_value in response.raw_headers:
            name, value = _text(raw_name).lower(), _text(raw_value)
            headers[name] = f"{headers[name]}, {value}" if name in headers else value
        self.status = response.status
        self.headers: Mapping[str, str] = headers
        self._response = response

    async def read(self) -> bytes:
        try:
            return await self._response.content.readany()
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            raise _translate(error) from None

    def close(self) -> None:
        self._response.release()


class PooledTransport:
    """Sends no cookies, follows no redirect, decodes nothing and never repeats a write."""

    def __init__(self, *, public_only: bool, silence_seconds: float) -> None:
        connector = aiohttp.TCPConnector(
            limit=0,
            keepalive_timeout=KEEP_ALIVE_SECONDS,
            socket_factory=partial(_open_socket, public_only=public_only, silence_seconds=silence_seconds),
        )
        self._session = aiohttp.ClientSession(
            connector=connector,
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            read_bufsize=256 * 1024,
            timeout=aiohttp.ClientTimeout(connect=CONNECT_SECONDS, sock_read=silence_seconds),
        )

    async def send(self, request: Request) -> Response:
        try:
            response = await self._session.request(
                request.method,
                request.url,
                headers=request.headers,
                data=request.body or None,
                middlewares=(_send_once,) if request.method in ("PUT", "DELETE") else None,
                allow_redirects=False,
            )
        except (aiohttp.ClientError, OSError) as error:
            raise _translate(error) from None
        return _PooledResponse(response)

    async def close(self) -> None:
        await self._session.close()
