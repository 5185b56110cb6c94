"""The asyncio client. Each method does what its namesake in `Client` does."""

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import aclosing, suppress
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, Self, Unpack

import httpx

from jobrelay.client import calls, verbs
from jobrelay.client.lanes import LaneTransport
from jobrelay.client.live import RECONNECT_SECONDS, LiveEvent, LiveStream
from jobrelay.client.partial_file import PartialFile
from jobrelay.client.protocol import Answer, Call, Plan, Retries, connection_options, raise_for_problem
from jobrelay.client.upload_source import Uploadable, UploadSource
from jobrelay.schemas.views import Asset, Job, Page

Arguments = ParamSpec("Arguments")


def _method(
    verb: Callable[Arguments, Plan[Answer]],
) -> Callable[Concatenate["AsyncClient", Arguments], Coroutine[Any, Any, Answer]]:
    async def method(self: "AsyncClient", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Answer:
        plan, answer = verb(*args, **kwargs), None
        while True:
            try:
                call = plan.send(answer)
            except StopIteration as end:
                result: Answer = end.value
                return result
            answer = await self.send(call)

    return verbs.described_as(verb, method)


class AsyncClient:
    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        retry_seconds: float = 60,
        transport: httpx.AsyncBaseTransport | None = None,
    ) -> None:
        self._http = httpx.AsyncClient(**connection_options(url, api_key), transport=transport or LaneTransport())
        self._retry_seconds = retry_seconds

    submit = _method(verbs.submit)
    submit_to_route = _method(verbs.submit_to_route)
    submit_batch = _method(verbs.submit_batch)
    run = _method(verbs.run)
    run_on_route = _method(verbs.run_on_route)
    get = _method(verbs.get)
    wait = _method(verbs.wait)
    cancel = _method(verbs.cancel)
    retry = _method(verbs.retry)
    link = _method(verbs.link)
    revoke_links = _method(verbs.revoke_links)
    erase_job = _method(verbs.erase_job)
    erase_upload = _method(verbs.erase_upload)
    erase_user = _method(verbs.erase_user)
    erase_source = _method(verbs.erase_source)
    get_group = _method(verbs.get_group)
    close_group = _method(verbs.close_group)
    cancel_group = _method(verbs.cancel_group)
    wait_for_group = _method(verbs.wait_for_group)
    get_budget = _method(verbs.get_budget)
    set_budget = _method(verbs.set_budget)
    delete_budget = _method(verbs.delete_budget)
    usage = _method(verbs.usage)
    create_token = _method(verbs.create_token)
    callback_secret = _method(verbs.callback_secret)

    def jobs(self, **filters: Unpack[verbs.JobFilters]) -> AsyncIterator[Job]:
        return self.each(calls.jobs(**filters))

    async def live(self, job_id: str, *, links: bool = False) -> AsyncGenerator[LiveEvent]:
        stream = LiveStream(job_id, links)
        while True:
            response = await self._with_retries(lambda: self._open(stream.request(self._http)))
            async with aclosing(response):
                with suppress(httpx.TransportError):
                    async for sent in stream.connected(response).aiter_sse():
                        if event := stream.read(sent):
                            yield event
            if stream.has_ended:
                return
            await asyncio.sleep(RECONNECT_SECONDS)

    async def download(self, asset: Asset, path: str | os.PathLike[str]) -> Path:
        async def fetch() -> httpx.Response:
            async with aclosing(await self._open(file.request(self._http))) as response:
                if response.is_success:
                    async for chunk in response.aiter_bytes():
                        await asyncio.to_thread(file.write, chunk)
            return response

        with PartialFile(asset, path) as file:
            raise_for_problem(await self._with_retries(fetch))
        return file.path

    async def upload(
        self, path: Uploadable, key: str | None = None, *, name: str | None = None, user: str | None = None
    ) -> Asset:
        with await asyncio.to_thread(UploadSource, path, key, name, user) as source:
            return source.call.read(await self._with_retries(lambda: self._http.send(source.request(self._http))))

    async def send(self, call: Call[Answer]) -> Answer:
        request = call.request(self._http)
        return call.read(await self._with_retries(lambda: self._http.send(request)))

    async def each(self, call: Call[Page[Answer]]) -> AsyncIterator[Answer]:
        next_call: Call[Page[Answer]] | None = call
        while next_call:
            page = await self.send(next_call)
            for item in page.items:
                yield item
            next_call = call.after(page)

    async def _open(self, request: httpx.Request) -> httpx.Response:
        response = await self._http.send(request, stream=True)
        if not response.is_success:
            async with aclosing(response):
                await response.aread()
        return response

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
