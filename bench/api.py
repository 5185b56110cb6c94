"""Plain calls to a running jobrelay, on one connection. No client library stands between it and the clock."""

import secrets
import time
from http.client import HTTPConnection
from typing import Any

import orjson

from bench.checks import Failed, expect
from bench.load import MODEL, Target

IDLE_SECONDS_MAX = 30


def new_key() -> str:
    return secrets.token_hex(13)


def job_request(key: str, **job_input: object) -> dict[str, Any]:
    """For the driver's provider, which counts bills by the prompt."""
    return {"provider": "replicate", "model": MODEL, "input": {"prompt": key, **job_input}}


class Api:
    def __init__(self, target: Target) -> None:
        self._connection = HTTPConnection(target.apis[0], timeout=300)
        self._used_at = time.monotonic()
        self._headers = {"Authorization": f"Bearer {target.api_key}"}

    def close(self) -> None:
        self._connection.close()

    def call(
        self, method: str, path: str, body: object = None, headers: dict[str, str] | None = None, status: int = 200
    ) -> bytes:
        content = body if body is None or isinstance(body, bytes) else orjson.dumps(body)
        if time.monotonic() - self._used_at > IDLE_SECONDS_MAX:
            self._connection.close()  # The server may have, and the request opens a new one.
        self._used_at = time.monotonic()
        self._connection.request(method, path, content, self._headers | (headers or {}))
        reply = self._connection.getresponse()
        answer = reply.read()
        if reply.status != status:
            raise Failed(f"{method} {path} was answered with {reply.status}, not {status}: {answer[:300]!r}")
        return answer

    def json(self, *arguments: Any, **options: Any) -> Any:
        return orjson.loads(self.call(*arguments, **options))

    def submit(self, request: dict[str, Any], headers: dict[str, str] | None = None, status: int = 201) -> Any:
        keyed = {"Idempotency-Key": request["input"]["prompt"], **(headers or {})}
        return self.json("POST", "/v1/jobs", request, keyed, status)

    def completed_job(self, *, with_source: bool = False, **job_input: object) -> Any:
        key = new_key()
        source = {"source": {"id": key, "version": 1}} if with_source else {}
        job = self.submit(job_request(key, **job_input) | source, {"Prefer": "wait=60"})
        expect("A job's state after a minute", job["state"], "completed")
        return job

    def queued_job(self) -> Any:
        """One that the provider has accepted, and will hold."""
        job = self.submit(job_request(new_key(), hold=True))
        return self.once_in(job, "queued")

    def once_in(self, job: Any, state: str) -> Any:
        deadline = time.monotonic() + 60
        while (job := self.json("GET", f"/v1/jobs/{job['job_id']}"))["state"] != state and time.monotonic() < deadline:
            time.sleep(0.02)
        expect("A job's state after a minute", job["state"], state)
        return job
