"""Reads a job's live stream, with no I/O. After a reconnect, nothing is repeated."""

from dataclasses import replace
from typing import Literal

import httpx
import msgspec
from httpx_sse import EventSource, ServerSentEvent

from jobrelay.client import calls
from jobrelay.client.protocol import raise_for_problem
from jobrelay.schemas.errors import JobrelayError
from jobrelay.schemas.views import Job

EVENT_STREAM = "text/event-stream"
RECONNECT_SECONDS = 0.2


class LiveEvent(msgspec.Struct, frozen=True):
    """`output` and `logs` have the new `text`, and `progress` a fraction. `end` comes last, and has the `job`."""

    kind: Literal["output", "logs", "progress", "end"]
    text: str = ""
    progress: float | None = None
    job: Job | None = None


class LiveStream:
    def __init__(self, job_id: str, links: bool) -> None:
        self.has_ended = False
        self._call = replace(calls.live(job_id), query={"links": links or None})
        self._last_id = "0"
        self._progress: float | None = None
        self._logs: list[str] = []
        self._logs_to_skip = ""

    def request(self, http: httpx.Client | httpx.AsyncClient) -> httpx.Request:
        request = self._call.request(http)
        request.headers.update({"Accept": EVENT_STREAM, "Last-Event-ID": self._last_id})
        return request

    def connected(self, response: httpx.Response) -> EventSource:
        raise_for_problem(response)
        if not response.headers.get("content-type", "").startswith(EVENT_STREAM):
            raise JobrelayError(f"The answer from {response.url.host} is not jobrelay's: it is no event stream.")
        self._logs_to_skip = "".join(self._logs)  # The server resumes the output, but starts the logs again.
        return EventSource(response)

    def read(self, sent: ServerSentEvent) -> LiveEvent | None:
        """Return what is new. A keep-alive has nothing, nor has a kind of event that a later server adds."""
        self._last_id = sent.id or self._last_id
        match sent.event:
            case "output":
                return LiveEvent("output", sent.json())
            case "logs" if text := self._new_logs(sent.json()):
                return LiveEvent("logs", text)
            case "progress" if sent.json() != self._progress:
                self._progress = sent.json()
                return LiveEvent("progress", progress=self._progress)
            case "end":
                self.has_ended = True
                return LiveEvent("end", job=msgspec.json.decode(sent.data, type=Job))
        return None

    def _new_logs(self, text: str) -> str:
        if self._logs_to_skip.startswith(text):
            self._logs_to_skip = self._logs_to_skip.removeprefix(text)
            return ""
        self._logs.append(text.removeprefix(self._logs_to_skip))
        self._logs_to_skip = ""
        return self._logs[-1]
