"""The API's rules for a client, with no I/O: what to send, when to retry, how to read an answer."""

import os
import time
from collections.abc import Generator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Self, TypeVar

import httpx
import msgspec

from jobrelay.schemas.backoff import backoff_seconds
from jobrelay.schemas.errors import JobrelayError
from jobrelay.schemas.groups import Group
from jobrelay.schemas.identity import check_caller_key
from jobrelay.schemas.views import Job, Page, Problem

Answer = TypeVar("Answer")

DEFAULT_URL = "http://127.0.0.1:8700"
ANSWER_SECONDS = 30
# This is under the idle limit of most proxies.
WAIT_STEP_SECONDS = 25
_RETRIED_STATUSES = (429, 502, 503, 504)


class ApiError(JobrelayError):
    """jobrelay refused the request. `code` is stable, and `extra` holds the problem's further fields."""

    def __init__(self, status: int, code: str, detail: str, extra: Mapping[str, Any] | None = None) -> None:
        super().__init__(detail)
        self.status = status
        self.code = code
        self.extra = extra or {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Task queues and process pools pickle the errors of their workers."""
        return type(self), (self.status, self.code, str(self), self.extra)


class Unreachable(JobrelayError):
    """No answer came. The request may have been recorded, and sending it again under its key is safe."""


class WaitTimeout(JobrelayError, TimeoutError):
    """The job is still open, and goes on."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.job = job

    def __str__(self) -> str:
        return f"{self.job.job_id} is still {self.job.state}."


class GroupTimeout(JobrelayError, TimeoutError):
    """The group has not ended, and its jobs go on."""

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self.group = group

    def __str__(self) -> str:
        why = "has open jobs" if self.group.closed_at else "is not closed, so it cannot end"
        return f"The group {self.group.group!r} {why}."


@dataclass(frozen=True)
class Call(Generic[Answer]):
    """One request. Sending any of them again pays nothing twice."""

    method: str
    path: str
    answer: type[Answer]
    query: Mapping[str, Any] = field(default_factory=dict)
    body: Any = None
    key: str | None = None
    wait_seconds: int = 0

    def __iter__(self) -> "Plan[Answer]":
        """Let a plan write `answer = yield from call`."""
        answer: Answer = yield self
        return answer

    def after(self, page: Page[Any]) -> Self | None:
        """The call for the next page of a list, if there is one."""
        return None if page.next_cursor is None else replace(self, query={**self.query, "cursor": page.next_cursor})

    def request(self, http: httpx.Client | httpx.AsyncClient, file: Any = None) -> httpx.Request:
        headers = {} if self.body is None else {"Content-Type": "application/json"}
        if self.key is not None:
            headers["Idempotency-Key"] = check_caller_key(self.key)
        if self.wait_seconds:
            headers["Prefer"] = f"wait={self.wait_seconds}"
        return http.build_request(
            self.method,
            self.path,
            params={name: value for name, value in self.query.items() if value is not None},
            content=file if self.body is None else msgspec.json.encode(self.body),
            headers=headers,
            timeout=ANSWER_SECONDS + self.wait_seconds,
        )

    def read(self, response: httpx.Response) -> Answer:
        raise_for_problem(response)
        try:
            return msgspec.json.decode(response.content, type=self.answer)
        except msgspec.DecodeError as error:
            raise JobrelayError(f"The answer from {response.url.host} is not jobrelay's: {error}.") from None


# A plan yields each request, is sent its answer, and returns a result. So the blocking and the async client share it.
Plan = Generator[Call[Any], Any, Answer]


def raise_for_problem(response: httpx.Response) -> None:
    if response.is_success:
        return
    try:
        problem = msgspec.json.decode(response.content, type=Problem)
    except msgspec.DecodeError:
        raise ApiError(
            response.status_code, "unknown", f"{response.url.host} answered {response.status_code}."
        ) from None
    extra = {name: value for name, value in response.json().items() if name not in Problem.__struct_fields__}
    raise ApiError(response.status_code, problem.code, problem.detail, extra)


def connection_options(url: str | None, api_key: str | None) -> dict[str, Any]:
    api_key = (api_key or os.environ.get("JOBRELAY_API_KEY") or "").strip()
    if not (api_key and api_key.isascii() and api_key.isprintable()):
        raise JobrelayError("No API key. Set JOBRELAY_API_KEY; `jobrelay dev` writes one into its `env` file.")
    url = url or os.environ.get("JOBRELAY_URL") or DEFAULT_URL
    if not url.startswith(("http://", "https://")):
        raise JobrelayError(f"JOBRELAY_URL must start with http:// or https://, and is {url!r}.")
    return {"base_url": url, "headers": {"Authorization": f"Bearer {api_key}"}, "timeout": ANSWER_SECONDS}


class Retries:
    """The retries of one call, for up to `seconds` after its first failure."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._give_up_at: float | None = None
        self._tries = 0

    def after_error(self, error: httpx.TransportError) -> float:
        """How long to wait before the next try. Raises if there is to be none."""
        if (wait := self._next_wait(0)) is None:
            url = error.request.url
            raise Unreachable(f"Cannot reach jobrelay at {url.scheme}://{url.netloc.decode()}: {error!r}.") from None
        return wait

    def after_response(self, response: httpx.Response) -> float | None:
        """How long to wait before the next try. None if this response is the answer."""
        if response.status_code not in _RETRIED_STATUSES:
            return None
        asked = response.headers.get("retry-after", "")
        return self._next_wait(float(asked) if asked.isdecimal() else 0)

    def _next_wait(self, at_least: float) -> float | None:
        now = time.monotonic()
        self._give_up_at = self._give_up_at or now + self._seconds
        wait = max(at_least, backoff_seconds(self._tries, 0.1, 5, seed=str(now)))
        self._tries += 1
        return wait if now + wait <= self._give_up_at else None


class WaitTimer:
    """Splits a long wait into short requests."""

    def __init__(self, timeout: float | None) -> None:
        self._ends_at = float("inf") if timeout is None else time.monotonic() + timeout

    def step_seconds(self) -> int:
        return round(min(WAIT_STEP_SECONDS, max(0, self._ends_at - time.monotonic()) + 0.49))

    @property
    def has_run_out(self) -> bool:
        return time.monotonic() >= self._ends_at
