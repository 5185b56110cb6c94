"""The blocking client."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self, Unpack

import httpx

from jobrelay.client import calls
from jobrelay.client.partial_file import PartialFile
from jobrelay.client.protocol import Answer, Call, Retries, WaitTimer, connection_options, raise_for_problem
from jobrelay.schemas.views import Asset, Job, Page


class Client:
    """`url` and `api_key` default to JOBRELAY_URL and JOBRELAY_API_KEY. Calls are retried for `retry_seconds`."""

    def __init__(self, url: str | None = None, api_key: str | None = None, *, retry_seconds: float = 60) -> None:
        self._http = httpx.Client(**connection_options(url, api_key))
        self._retry_seconds = retry_seconds

    def submit(self, provider: str, model: str, input: Mapping[str, Any], **options: Unpack[calls.JobOptions]) -> Job:
        """Record a job. The same key or source returns the same job, however often it is sent."""
        return self.send(calls.submit(provider, model, input, **options))

    def submit_to_route(self, route: str, input: Mapping[str, Any], **options: Unpack[calls.JobOptions]) -> Job:
        return self.send(calls.submit_to_route(route, input, **options))

    def get(self, job_id: str) -> Job:
        return self.send(calls.get(job_id))

    def wait(self, job_id: str, timeout: float | None = None) -> Job:
        """The job at its end, whichever end that is. Raises `WaitTimeout` if the time runs out first."""
        timer = WaitTimer(timeout)
        while not timer.is_over(job := self.send(calls.get(job_id, timer.step_seconds()))):
            pass
        return job

    def cancel(self, job_id: str) -> Job:
        """Ask for a cancel. `wait` tells how the job ended."""
        return self.send(calls.steer(job_id, "cancel"))

    def download(self, asset: Asset, path: str | os.PathLike[str]) -> Path:
        """Save a file, resuming after a break, and check its SHA-256."""

        def fetch() -> httpx.Response:
            with self._http.stream("GET", file.url, headers=file.headers) as response:
                if not response.is_success:
                    response.read()
                    return response
                for chunk in response.iter_bytes():
                    file.write(chunk)
            return response

        with PartialFile(asset, path) as file:
            raise_for_problem(self._with_retries(fetch))
        return file.path

    def upload(self, path: str | os.PathLike[str], key: str | None = None) -> Asset:
        """Store an input file, for `{"$asset": asset.asset_id}`. With a key, a repeat returns the same asset."""
        call = calls.upload(key, os.fsencode(os.path.basename(path)).decode(errors="replace"))

        def post() -> httpx.Response:
            with open(path, "rb") as file:
                return self._http.send(call.request(self._http, file))

        return call.read(self._with_retries(post))

    def send(self, call: Call[Answer]) -> Answer:
        """Make any request in `jobrelay.client.calls`."""
        request = call.request(self._http)
        return call.read(self._with_retries(lambda: self._http.send(request)))

    def each(self, call: Call[Page[Answer]]) -> Iterator[Answer]:
        """Every item of a list, page by page."""
        while True:
            page = self.send(call)
            yield from page.items
            if page.next_cursor is None:
                return
            call = replace(call, query={**call.query, "cursor": page.next_cursor})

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
