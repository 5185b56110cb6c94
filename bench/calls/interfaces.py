"""The Replicate facade, routes, the console and the metrics, one call at a time."""

import os
import re

import httpx

from bench.api import new_key
from bench.calls.api_calls import KIB, MIB, ApiCalls
from bench.checks import expect
from bench.load import MODEL

FACADE = "/replicate/v1"
ROUTES = f"""
[[routes.paint.targets]]
provider = "replicate"
model = "{MODEL}"
input = {{ steps = "$.num_steps" }}
output = "$[*]"
"""
CONSOLE_PAGES = ("", "/jobs", "/jobs?state=completed", "/reviews", "/routes")


class InterfaceCalls(ApiCalls):
    def time_interfaces(self, url: str, api_key: str, large_file_bytes: int) -> None:
        self._predictions("small", 0, self._runs)
        self._predictions("1 MiB input", MIB, self._large_runs)
        for size, length in (("1 KiB", KIB), (f"{large_file_bytes // MIB} MiB", large_file_bytes)):
            self._upload(size, length)
        self._routed_jobs()
        for path in (f"{FACADE}/predictions", "/v1/comparisons", "/metrics"):
            self._each(f"GET {path}", "", [""] * self._large_runs)
        self._console(_log_in(url, api_key))

    def _predictions(self, size: str, padding: int, runs: int) -> None:
        def create(_: int) -> str:
            body = {"input": {"prompt": new_key(), "hold": True, "text": "x" * padding}}
            return self._api.json("POST", f"{FACADE}/models/{MODEL}/predictions", body, status=201)["id"]

        ids = self.sheet.time(f"POST {FACADE}/models/…/predictions", size, create, range(runs)).results
        for job_id in ids:
            self._api.once_in({"job_id": job_id}, "queued")
        self._each(f"GET {FACADE}/predictions/{{id}}", f"{size}, open", ids)
        self._each("GET /v1/jobs/{id}/live", size, ids)
        self._each(f"POST {FACADE}/predictions/{{id}}/cancel", size, ids)
        self._each(f"GET {FACADE}/predictions/{{id}}", f"{size}, ended", ids)

    def _upload(self, size: str, length: int) -> None:
        form = httpx.Request("POST", "/", files={"content": ("input.bin", os.urandom(length))})
        body, headers = form.read(), {"Content-Type": form.headers["content-type"]}

        def upload(_: int) -> int:
            return self._api.json("POST", f"{FACADE}/files", body, headers, 201)["size"]

        sizes = self.sheet.time(f"POST {FACADE}/files", size, upload, range(self._large_runs)).results
        expect("Uploads of the right size", sizes.count(length), self._large_runs)

    def _routed_jobs(self) -> None:
        requests = [{"route": "paint", "input": {"prompt": new_key(), "num_steps": 4}} for _ in range(self._runs)]
        for job in self.sheet.time("POST /v1/jobs", "on a route", self._api.submit, requests).results:
            self._api.once_in(job, "completed")

    def _console(self, cookie: dict[str, str]) -> None:
        api = self._api
        pages = {page: page for page in CONSOLE_PAGES} | {"/jobs/{id}": f"/jobs/{api.completed_job()['job_id']}"}
        for name, page in pages.items():
            paths = [f"/console{page}"] * self._large_runs
            self.sheet.time(f"GET /console{name}", "", lambda path: api.call("GET", path, None, cookie), paths)


def _log_in(url: str, api_key: str) -> dict[str, str]:
    with httpx.Client(base_url=url) as browser:
        csrf = re.findall(r'name="csrf" value="(\w+)"', browser.get("/console/login").text)[0]
        expect("A login's status", browser.post("/console/login", data={"key": api_key, "csrf": csrf}).status_code, 303)
        return {"Cookie": "; ".join(f"{name}={value}" for name, value in browser.cookies.items())}
