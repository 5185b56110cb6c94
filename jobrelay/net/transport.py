"""An httpx transport on aiohttp's connection pool.

httpx's own pool slows down as calls in flight grow, and cannot check an address as it connects.
`httpx.ConnectError` is raised only where no connection opened, so it proves that nothing was sent.
"""

import socket
from collections.abc import AsyncIterator

import aiohttp
import httpx
from yarl import URL

from jobrelay.net.hosts import is_public

CONNECT_SECONDS = 10
# This is shorter than servers keep an idle connection. A request sent on one that is closing would have an unknown
# outcome.
KEEP_ALIVE_SECONDS = 4


class PrivateAddress(httpx.ConnectError):
    pass


class _Refused(OSError):
    pass


def _public_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """Check the exact address that is about to be connected to, so that a changing DNS answer cannot slip past."""
    family, kind, protocol, _, target = address
    if not is_public(target[0]):
        raise _Refused("private address")
    return socket.socket(family, kind, protocol)


def _translate(error: Exception) -> httpx.TransportError:
    # aiohttp's messages can quote the URL, whose query may be a credential.
    if isinstance(error, aiohttp.ClientConnectorError):
        if isinstance(error.os_error, _Refused):
            return PrivateAddress("it has a private address")
        return httpx.ConnectError(f"cannot connect ({error.os_error.strerror or error.os_error})")
    if isinstance(error, aiohttp.ConnectionTimeoutError):
        return httpx.ConnectError("cannot connect (timed out)")
    if isinstance(error, aiohttp.InvalidURL):
        return httpx.ConnectError("the URL is not valid")
    if isinstance(error, TimeoutError):
        return httpx.ReadTimeout("it stopped answering")
    return httpx.ReadError(f"the connection broke ({type(error).__name__})")


async def _send_once(request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType) -> aiohttp.ClientResponse:
    """aiohttp repeats a PUT or DELETE after these two errors, and a provider may act on both copies."""
    try:
        return await send(request)
    except aiohttp.ClientConnectorError:
        raise
    except (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError) as error:
        raise _translate(error) from None


class _Body(httpx.AsyncByteStream):
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            while chunk := await self._response.content.readany():
                yield chunk
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            raise _translate(error) from None

    async def aclose(self) -> None:
        self._response.release()


class PooledTransport(httpx.AsyncBaseTransport):
    """Sends no cookies, follows no redirect, decodes nothing and never repeats a write."""

    def __init__(self, *, public_only: bool, silence_seconds: float) -> None:
        connector = aiohttp.TCPConnector(
            limit=0,
            keepalive_timeout=KEEP_ALIVE_SECONDS,
            socket_factory=_public_socket if public_only else None,
        )
        self._session = aiohttp.ClientSession(
            connector=connector,
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            read_bufsize=256 * 1024,
            timeout=aiohttp.ClientTimeout(connect=CONNECT_SECONDS, sock_read=silence_seconds),
        )

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        url, stream = request.url, request.stream
        # The URL is built from the parts that httpx parsed, so the host that was checked is the host that is called.
        target = URL(f"{url.scheme}://{url.netloc.decode()}{url.raw_path.decode()}", encoded=True)
        try:
            response = await self._session.request(
                request.method,
                target,
                headers=request.headers.multi_items(),
                data=(b"".join(stream) or None) if isinstance(stream, httpx.SyncByteStream) else stream,
                middlewares=(_send_once,) if request.method in ("PUT", "DELETE") else None,
                allow_redirects=False,
            )
        except (aiohttp.ClientError, OSError) as error:
            raise _translate(error) from None
        return httpx.Response(response.status, headers=list(response.raw_headers), stream=_Body(response))

    async def aclose(self) -> None:
        await self._session.close()
