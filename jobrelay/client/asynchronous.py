"""The asyncio client. Each method does what its namesake in `Client` does."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, Unpack

import httpx

from jobrelay.client import calls
from jobrelay.client.lanes import LaneTransport
from jobrelay.client.partial_file import PartialFile
from jobrelay.client.protocol import Answer, Call, Retries, WaitTimer, connection_options, raise_for_problem
from jobrelay.schemas.views import Asset, Job, Page


class AsyncClient:
    def __init__(self, url: str | None = None, api_key: str | None = None, *, retry_seconds: float = 60) -> None:
        self._http = httpx.AsyncClient(**connection_options(url, api_key), transport=LaneTransport())
        self._retry_seconds = retry_seconds

    async def submit(
        self, provider: str, model: str, input: Mapping[str, Any], **options: Unpack[calls.JobOptions]
    ) -> Job:
        return await self.send(calls.submit(provider, model, input, **options))

    async def submit_to_route(self, route: str, input: Mapping[str, Any], **options: Unpack[calls.JobOptions]) -> Job:
        return await self.send(calls.submit_to_route(route, input, **options))

    async def get(self, job_id: str) -> Job:
        return await self.send(calls.get(job_id))

    async def wait(self, job_id: str, timeout: float | None = None) -> Job:
        timer = WaitTimer(timeout)
        while not timer.is_over(job := await self.send(calls.get(job_id, timer.step_seconds()))):
            pass
        return job

    async def cancel(self, job_id: str) -> Job:
        return await self.send(calls.steer(job_id, "cancel"))

    async def download(self, asset: Asset, path: str | os.PathLike[str]) -> Path:
        async def fetch() -> httpx.Response:
            async with self._http.stream("GET", file.url, headers=file.headers) as response:
                if not response.is_success:
                    await response.aread()
                    return response
                async for chunk in response.aiter_bytes():
                    await asyncio.to_thread(file.write, chunk)
            return response

        with PartialFile(asset, path) as file:
            raise_for_problem(await self._with_retries(fetch))
        return file.path

    async def upload(self, path: str | os.PathLike[str], key: str | None = None) -> Asset:
        async def blocks() -> AsyncIterator[bytes]:
            with open(path, "rb") as file:
                while block := await asyncio.to_thread(file.read, 1024 * 1024):
                    yield block

        call = calls.upload(key, os.fsencode(os.path.basename(path)).decode(errors="replace"))
        return call.read(await self._with_retries(lambda: self._http.send(call.request(self._http, blocks()))))

    async def send(self, call: Call[Answer]) -> Answer:
        request = call.request(self._http)
        return call.read(await self._with_retries(lambda: self._http.send(request)))

    async def each(self, call: Call[Page[Answer]]) -> AsyncIterator[Answer]:
        while True:
            page = await self.send(call)
            for item in page.items:
                yield item
            if page.next_cursor is None:
                return
            call = replace(call, query={**call.query, "cursor": page.next_cursor})

    async def _with_retries(self, exchange: Callable[[], Awaitable[httpx.Response]]) -> httpx.Response:
        retries = Retries(self._retry_seconds)
        while True:
            try:
                response = await exchange()
            except httpx.TransportError as error:
                await asyncio.sleep(retries.after_error(error))
                continue
            if (wait := retries.after_response(response)) is None:
                return response
            await asyncio.sleep(wait)

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
