"""An httpx transport whose cost does not grow with the calls in flight.

httpx's pool scans all its connections for each request, so a thousand waiting jobs would stall it.
Here each call has a pool of one connection to itself, and hands it on when it is done.
"""

import asyncio
from collections.abc import AsyncIterator, Callable

import httpx

LANES_MAX = 512


class _Body(httpx.AsyncByteStream):
    def __init__(self, response: httpx.Response, done: Callable[[], None]) -> None:
        self._response = response
        self._done = done

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._response.aiter_raw():
            yield chunk

    async def aclose(self) -> None:
        try:
            await self._response.aclose()
        finally:
            self._done()


class LaneTransport(httpx.AsyncBaseTransport):
    def __init__(self) -> None:
        self._tls = httpx.create_ssl_context()
        self._lanes: list[httpx.AsyncHTTPTransport] = []
        self._free: asyncio.LifoQueue[httpx.AsyncHTTPTransport] = asyncio.LifoQueue()

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        if self._free.empty() and len(self._lanes) < LANES_MAX:
            self._lanes.append(httpx.AsyncHTTPTransport(verify=self._tls))
            self._free.put_nowait(self._lanes[-1])
        lane = await self._free.get()
        try:
            response = await lane.handle_async_request(request)
        except BaseException:
            self._free.put_nowait(lane)
            raise
        body = _Body(response, lambda: self._free.put_nowait(lane))
        return httpx.Response(response.status_code, headers=response.headers, stream=body)

    async def aclose(self) -> None:
        for lane in self._lanes:
            await lane.aclose()
