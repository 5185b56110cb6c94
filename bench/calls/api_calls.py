"""Each call of the HTTP API, one at a time. Every answer's status is checked."""

import os
from collections.abc import Iterable
from typing import Any
from urllib.parse import urlsplit

import orjson

from bench.api import Api, job_request, new_key
from bench.calls.sheet import Sheet
from bench.checks import expect

KIB, MIB = 1024, 1024 * 1024
_PLAIN_GETS = ("/healthz", "/readyz", "/openapi.json", "/v1/providers", "/v1/unmatched-events", "/v1/callback-secret")


def open_review(api: Api) -> str:
    """A key that comes again with another request opens one."""
    key = new_key()
    job = api.submit(job_request(key, hold=True))
    api.submit(job_request(key, hold=True, other=True), status=409)
    return next(
        it["review_id"] for it in api.json("GET", "/v1/reviews?limit=1000")["items"] if it["job_id"] == job["job_id"]
    )


class ApiCalls:
    def __init__(self, api: Api, runs: int, large_runs: int, callback_url: str) -> None:
        self.sheet = Sheet("API call")
        self._api, self._runs, self._large_runs, self._callback_url = api, runs, large_runs, callback_url

    def time_all(self, large_file_bytes: int) -> None:
        self._lists()
        self._jobs("small", 0, self._runs)
        self._jobs("1 MiB input", MIB, self._large_runs)
        self._files("1 KiB", KIB, self._runs)
        self._files(f"{large_file_bytes // MIB} MiB", large_file_bytes, self._large_runs)
        self._ended_jobs()
        self._reviews()
        self._accounts()

    def _each(self, name: str, size: str, ids: Iterable[str], body: object = None, status: int = 200) -> list[Any]:
        """`name` is a method and a path, in which each id replaces {id}."""
        method, path = name.split()

        def call(id_: str) -> bytes:
            return self._api.call(method, path.replace("{id}", id_), body, status=status)

        return self.sheet.time(name, size, call, ids).results

    def _lists(self) -> None:
        for path in _PLAIN_GETS:
            self._each(f"GET {path}", "", [""] * self._runs)
        for limit, runs in ((1, self._runs), (50, self._runs), (1000, self._large_runs)):
            self._each(f"GET /v1/jobs?limit={limit}", "", [""] * runs)

    def _jobs(self, size: str, padding: int, runs: int) -> None:
        api = self._api
        requests = [job_request(new_key(), hold=True, text="x" * padding) for _ in range(runs)]
        jobs = self.sheet.time("POST /v1/jobs", size, api.submit, requests).results
        self.sheet.time("POST /v1/jobs", f"{size}, repeated", lambda it: api.submit(it, status=200), requests)
        ids = [api.once_in(job, "queued")["job_id"] for job in jobs]
        for name in ("GET /v1/jobs/{id}", "GET /v1/jobs/{id}/events", "POST /v1/jobs/{id}/poll"):
            self._each(name, size, ids)
        self._each("POST /v1/jobs/{id}/cancel", size, ids)
        for job in jobs:
            api.once_in(job, "canceled")
        self._each("POST /v1/jobs/{id}/retry", size, ids, status=201)
        self._each("DELETE /v1/jobs/{id}", size, ids)

    def _files(self, size: str, length: int, runs: int) -> None:
        api, content = self._api, os.urandom(length)

        def upload(_: int) -> Any:
            return api.json("POST", "/v1/files", content, {"Idempotency-Key": new_key()}, 201)["asset_id"]

        def last_kib(asset_id: str) -> bytes:
            return api.call("GET", f"/v1/assets/{asset_id}", None, {"Range": f"bytes=-{KIB}"}, 206)

        ids = self.sheet.time("POST /v1/files", size, upload, range(runs)).results
        expect("Downloads that are the upload", self._each("GET /v1/assets/{id}", size, ids).count(content), runs)
        ranges = self.sheet.time("GET /v1/assets/{id}", f"{size}, its last KiB", last_kib, ids).results
        expect("Ranges that are right", ranges.count(content[-KIB:]), runs)
        self._each("HEAD /v1/assets/{id}", size, ids)
        links = [orjson.loads(it)["url"] for it in self._each("POST /v1/assets/{id}/link", size, ids, {})]
        tokens = [urlsplit(link).path.removeprefix("/v1/links/") for link in links]
        expect("Links that gave the upload", self._each("GET /v1/links/{id}", size, tokens).count(content), runs)
        self._each("DELETE /v1/assets/{id}/link", size, ids)
        self._each("DELETE /v1/assets/{id}", size, ids)

    def _ended_jobs(self) -> None:
        api = self._api
        sources = [api.completed_job(with_source=True)["source"]["id"] for _ in range(self._large_runs)]
        self._each("GET /v1/sources/{id}/current", "", sources * (self._runs // len(sources)))

        def erase(source_id: str) -> bytes:
            return api.call("POST", "/v1/erasures", {"tenant": "default", "source_id": source_id})

        self.sheet.time("POST /v1/erasures", "one job", erase, sources)
        job = api.once_in(api.submit(job_request(new_key()) | {"callback_url": self._callback_url}), "completed")
        self._each("POST /v1/jobs/{id}/resend-callback", "", [job["job_id"]] * self._runs)

    def _reviews(self) -> None:
        ids = [open_review(self._api) for _ in range(self._runs)]
        self._each("GET /v1/reviews", f"{len(ids)} open", [""] * self._runs)
        self._each("GET /v1/reviews/{id}", "", ids)
        self._each("POST /v1/reviews/{id}/resolve", "", ids, {"action": "dismiss", "reason": "a benchmark"})

    def _accounts(self) -> None:
        for verb in ("pause", "resume"):
            self._each(f"POST /v1/providers/{{id}}/{verb}", "", ["replicate"] * self._runs)

        def rotate(generation: int) -> bytes:
            return self._api.call("POST", "/v1/callback-secret/rotate", {"from_generation": generation})

        self.sheet.time("POST /v1/callback-secret/rotate", "", rotate, range(1, self._runs + 1))
