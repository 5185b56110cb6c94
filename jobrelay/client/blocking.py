"""The blocking client. It holds only the I/O, and shares every rule with `AsyncClient`."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Concatenate, ParamSpec, Self, Unpack

import httpx

from jobrelay.client import calls, verbs
from jobrelay.client.live import RECONNECT_SECONDS, LiveEvent, LiveStream
from jobrelay.client.partial_file import PartialFile
from jobrelay.client.protocol import Answer, Call, Plan, Retries, connection_options, raise_for_problem
from jobrelay.client.upload_source import Uploadable, UploadSource
from jobrelay.schemas.views import Asset, Job, Page

Arguments = ParamSpec("Arguments")


def _method(verb: Callable[Arguments, Plan[Answer]]) -> Callable[Concatenate["Client", Arguments], Answer]:
    def method(self: "Client", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Answer:
        plan, answer = verb(*args, **kwargs), None
        while True:
            try:
                call = plan.send(answer)
            except StopIteration as end:
                result: Answer = end.value
                return result
            answer = self.send(call)

    return verbs.described_as(verb, method)


class Client:
    """`url` and `api_key` default to JOBRELAY_URL and JOBRELAY_API_KEY. Calls are retried for `retry_seconds`."""

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        retry_seconds: float = 60,
        transport: httpx.BaseTransport | None = None,
    ) -> None:
        self._http = httpx.Client(**connection_options(url, api_key), transport=transport)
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

    def jobs(self, **filters: Unpack[verbs.JobFilters]) -> Iterator[Job]:
        """Every job that matches, newest first."""
        return self.each(calls.jobs(**filters))

    def live(self, job_id: str, *, links: bool = False) -> Iterator[LiveEvent]:
        """A job's text, logs and progress as they grow, and last its end. A broken stream is resumed."""
        stream = LiveStream(job_id, links)
        while True:
            response = self._with_retries(lambda: self._open(stream.request(self._http)))
            with closing(response), suppress(httpx.TransportError):
                yield from filter(None, map(stream.read, stream.connected(response).iter_sse()))
            if stream.has_ended:
                return
            time.sleep(RECONNECT_SECONDS)

    def download(self, asset: Asset, path: str | os.PathLike[str]) -> Path:
        """Save a file, resuming after a break, and check its SHA-256."""

        def fetch() -> httpx.Response:
            with closing(self._open(file.request(self._http))) as response:
                if response.is_success:
                    for chunk in response.iter_bytes():
                        file.write(chunk)
            return response

        with PartialFile(asset, path) as file:
            raise_for_problem(self._with_retries(fetch))
        return file.path

    def upload(
        self, path: Uploadable, key: str | None = None, *, name: str | None = None, user: str | None = None
    ) -> Asset:
        """Store a path, bytes or a binary file, for `{"$asset": asset.asset_id}`. A key makes a repeat harmless."""
        with UploadSource(path, key, name, user) as source:
            return source.call.read(self._with_retries(lambda: self._http.send(source.request(self._http))))

    def send(self, call: Call[Answer]) -> Answer:
        """Make any request in `jobrelay.client.calls`."""
        request = call.request(self._http)
        return call.read(self._with_retries(lambda: self._http.send(request)))

    def each(self, call: Call[Page[Answer]]) -> Iterator[Answer]:
        """Every item of a list, page by page."""
        next_call: Call[Page[Answer]] | None = call
        while next_call:
            page = self.send(next_call)
            yield from page.items
            next_call = call.after(page)

    def _open(self, request: httpx.Request) -> httpx.Response:
        """Leave the body of a success unread, for the caller to stream and close."""
        response = self._http.send(request, stream=True)
        if not response.is_success:
            with closing(response):
                response.read()
        return response

    def _with_retries(self, exchange: Callable[[], httpx.Response]) -> httpx.Response:
        retries = Retries(self._retry_seconds)
        while True:
            try:
                response = exchange()
            except httpx.TransportError as error:
                time.sleep(retries.after_error(error))
                continue
            if (wait := retries.after_response(response)) is None:
                return response
            time.sleep(wait)

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
