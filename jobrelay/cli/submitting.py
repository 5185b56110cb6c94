"""The work of `jobrelay jobs submit`."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from jobrelay.cli.explain import print_job
from jobrelay.cli.job_list import Line, check_file, read_file
from jobrelay.cli.output import plain, print_json, progress_bar, tell
from jobrelay.cli.remote import RETRY_SECONDS, connect, given
from jobrelay.client import ApiError, AsyncClient, Client, Job, calls
from jobrelay.schemas.errors import JobrelayError

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

SUBMITS_AT_ONCE = 32
# Every line would get these errors, so they end the run. Any other error concerns only its own line.
_RUN_STATUSES = (401, 429, 503)
_RUN_CODES = ("key_read_only", "role_not_here", "not_found")


def request_fields(**options: Any) -> dict[str, Any]:
    fields = given(**options)
    for name in {"input", "metadata"} & set(fields):
        try:
            fields[name] = msgspec.json.decode(fields[name], type=msgspec.Raw)
        except (msgspec.DecodeError, RecursionError, UnicodeEncodeError) as error:
            raise JobrelayError(f"--{name} is not valid JSON: {error}.") from None
    if "source" in fields:
        source_id, _, version = fields["source"].rpartition("@")
        if not source_id or not version.isdecimal():
            raise JobrelayError("--source is an id and a whole number, such as contract-583@7.")
        fields["source"] = {"id": source_id, "version": int(version)}
    return fields


def report(client: Client, job: Job, *, wait: bool, as_json: bool) -> Job:
    if wait and job.finished_at is None:
        tell(f"Waiting for {job.job_id}")
        job = client.wait(job.job_id)
    if as_json:
        print_json([job])
    else:
        print_job(job)
    return job


def submit_one(fields: dict[str, Any], key: str | None, *, wait: bool, as_json: bool) -> bool:
    if not {"provider", "route"} & set(fields):
        raise JobrelayError("Give --provider and --model, or --route, or --file.")
    if key is None and not {"source", "provider_job_id"} & set(fields):
        raise JobrelayError("Give --key or --source, so that running this again cannot pay twice.")
    client = connect()
    job = report(client, client.send(calls.create(fields, key)), wait=wait, as_json=as_json)
    return not wait or job.state == "completed"


def submit_file(path: Path, defaults: dict[str, Any], *, wait: bool, as_json: bool) -> bool:
    total = check_file(path, defaults)
    tally = asyncio.run(_submit_lines(read_file(path, defaults), total, wait, as_json))
    tell(f"{total} lines: " + ", ".join(f"{count} {what}" for what, count in sorted(tally.items())) + ".")
    return set(tally) == {"completed"} if wait else "refused" not in tally


def _is_about_the_line(error: ApiError) -> bool:
    if error.code == "unknown":  # A proxy answered. That concerns this line only if it is about its size.
        return error.status == 413
    return error.status not in _RUN_STATUSES and error.code not in _RUN_CODES


class _Run:
    def __init__(self, client: AsyncClient, progress: "Progress", *, wait: bool, as_json: bool) -> None:
        self.tally: Counter[str] = Counter()
        self._client, self._progress, self._wait, self._as_json = client, progress, wait, as_json
        self._open_jobs: list[tuple[int, str]] = []
        self._unanswered: set[int] = set()
        self._last_taken = 0
        self._failure: JobrelayError | None = None

    async def submit(self, lines: Iterator[Line], total: int) -> None:
        bar = self._progress.add_task("Submitted", total=total)
        try:
            await asyncio.gather(*(self._submit_some(lines, bar) for _ in range(SUBMITS_AT_ONCE)))
        except asyncio.CancelledError:
            tell(self._stopped("Interrupted."))
            raise
        if self._failure:
            raise JobrelayError(self._stopped(self._failure))

    def _stopped(self, cause: object) -> str:
        return (
            f"Stopped at line {min(self._unanswered, default=self._last_taken + 1)}: {cause} "
            "Every line before it was answered. Run the same command to go on: no line is paid twice."
        )

    async def _submit_some(self, lines: Iterator[Line], bar: "TaskID") -> None:
        """Submit lines until none are left or one fails. Lines under way finish, so that their jobs are reported."""
        try:
            while self._failure is None and (line := next(lines, None)):
                self._last_taken = line.number
                self._unanswered.add(line.number)
                job = await self._answer(line.number, self._client.send(calls.create(line.request, line.key)))
                self._unanswered.remove(line.number)
                if job and self._wait and job.finished_at is None:
                    self._open_jobs.append((line.number, job.job_id))
                elif job:
                    self._show(line.number, job)
                self._progress.advance(bar)
        except JobrelayError as error:
            self._failure = self._failure or error

    async def wait_for_ends(self) -> None:
        if self._open_jobs:
            bar, jobs = self._progress.add_task("Ended", total=len(self._open_jobs)), iter(sorted(self._open_jobs))
            await asyncio.gather(*(self._wait_for_some(jobs, bar) for _ in range(SUBMITS_AT_ONCE)))

    async def _wait_for_some(self, jobs: Iterator[tuple[int, str]], bar: "TaskID") -> None:
        for number, job_id in jobs:
            try:
                job = await self._answer(number, self._client.wait(job_id))
            except JobrelayError as error:
                raise JobrelayError(
                    f"Stopped waiting at line {number}, {job_id}: {error} "
                    "Every line was sent, and the jobs go on. Run the same command to wait again."
                ) from None
            if job:
                self._show(number, job)
            self._progress.advance(bar)

    async def _answer(self, number: int, call: Awaitable[Job]) -> Job | None:
        try:
            return await call
        except ApiError as error:
            if not _is_about_the_line(error):
                raise
            self.tally["refused"] += 1
            tell(f"line {number}: {plain(error)}")
            return None

    def _show(self, number: int, job: Job) -> None:
        self.tally[job.state if job.finished_at else "open"] += 1
        if self._as_json:
            print_json([{"line": number, **msgspec.structs.asdict(job)}])
        else:
            print(number, job.job_id, job.state, plain(job.request_key), sep="\t")


async def _submit_lines(lines: Iterator[Line], total: int, wait: bool, as_json: bool) -> Counter[str]:
    async with AsyncClient(retry_seconds=10 * RETRY_SECONDS) as client:
        with progress_bar() as progress:
            run = _Run(client, progress, wait=wait, as_json=as_json)
            await run.submit(lines, total)
            await run.wait_for_ends()
    return run.tally
