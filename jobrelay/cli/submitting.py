"""The work of `jobrelay jobs submit`."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from jobrelay.cli.explain import print_job
from jobrelay.cli.job_list import Line, check_file, read_file
from jobrelay.cli.output import plain, print_json, progress_bar, tell
from jobrelay.cli.remote import RETRY_SECONDS, connect
from jobrelay.client import ApiError, AsyncClient, Client, Job, calls
from jobrelay.schemas.errors import JobrelayError

SUBMITS_AT_ONCE = 32
# These answers are about the line. Any other would meet every line, so it ends the run.
_LINE_STATUSES = (400, 403, 404, 409, 413)


def request_fields(**options: Any) -> dict[str, Any]:
    fields = {name: value for name, value in options.items() if value is not None}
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


async def _submit_lines(lines: Iterator[Line], total: int, wait: bool, as_json: bool) -> Counter[str]:
    tally: Counter[str] = Counter()
    open_jobs: list[tuple[int, str]] = []

    def show(number: int, job: Job) -> None:
        tally[job.state if job.finished_at else "open"] += 1
        if as_json:
            print_json([{"line": number, **msgspec.structs.asdict(job)}])
        else:
            print(number, job.job_id, job.state, plain(job.request_key), sep="\t")

    async def submit_some() -> None:
        for line in lines:
            try:
                job = await client.send(calls.create(line.request, line.key))
            except ApiError as error:
                if error.status not in _LINE_STATUSES:
                    raise
                tally["refused"] += 1
                tell(f"line {line.number}: {plain(error)}")
            else:
                if wait and job.finished_at is None:
                    open_jobs.append((line.number, job.job_id))
                else:
                    show(line.number, job)
            progress.advance(submitted)

    async def wait_for_some(jobs: Iterator[tuple[int, str]]) -> None:
        for number, job_id in jobs:
            show(number, await client.wait(job_id))
            progress.advance(ended)

    async with AsyncClient(retry_seconds=10 * RETRY_SECONDS) as client:
        with progress_bar() as progress:
            submitted = progress.add_task("Submitted", total=total)
            await asyncio.gather(*(submit_some() for _ in range(SUBMITS_AT_ONCE)))
            if open_jobs:
                ended, jobs = progress.add_task("Ended", total=len(open_jobs)), iter(open_jobs)
                await asyncio.gather(*(wait_for_some(jobs) for _ in range(SUBMITS_AT_ONCE)))
    return tally
