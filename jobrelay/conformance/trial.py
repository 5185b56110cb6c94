"""What one check works with: a simulator and an account of its own, in a running installation."""

import asyncio
import hashlib
import time
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from uuid import uuid4

from jobrelay.client import AsyncClient, calls
from jobrelay.schemas.states import RANK
from jobrelay.schemas.views import Job, Review, Timeline
from jobrelay.sim.simulator import Simulator

Script = Mapping[str, object]

LOOK_AGAIN_SECONDS = 0.1
NO_FILES = "its jobs make no files"


class CheckFailed(Exception):
    pass


class DoesNotApply(Exception):
    pass


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise CheckFailed(f"{what}: expected {wanted!r}, found {found!r}")


def require(has_it: bool, otherwise: str) -> None:
    if not has_it:
        raise DoesNotApply(otherwise)


class Trial:
    def __init__(self, sim: Simulator[Any], account: str, client: AsyncClient, url: str, wait_seconds: float) -> None:
        self.sim = sim
        self.traits = sim.traits
        self.faults = sim.faults
        self.client = client
        self.bare_url = f"{url}/webhooks/{account}"
        self.job_ids: list[str] = []
        self.account = account
        self._wait_seconds = wait_seconds
        sim.webhook_url = self.bare_url

    async def submit(self, script: Script | None = None, deadline_seconds: float | None = None) -> Job:
        job = await self.client.submit(
            self.account,
            self.sim.model,
            self.sim.job_input(script),
            key=uuid4().hex,
            deadline_seconds=deadline_seconds,
        )
        self.job_ids.append(job.job_id)
        return job

    async def held(self, script: Script | None = None) -> tuple[Job, str]:
        """Start a job that stays open until it is told to finish. Return it with the provider's id."""
        job = await self.submit({"hold": True, **(script or {})})
        job = await self.until(job, "the create to be accepted", lambda it: it.provider_job_id or it.finished_at)
        expect("The job's end, before the provider's", job.finished_at and (job.state, job.error), None)
        return job, job.provider_job_id or ""

    async def eventually(self, job: Job, what: str, holds: Callable[[], Awaitable[object]]) -> None:
        give_up_at = time.monotonic() + self._wait_seconds
        while not await holds():
            if time.monotonic() > give_up_at:
                now = await self.client.get(job.job_id)
                cause = f", waiting on {now.waiting.on} ({now.waiting.last_error or 'no error'})" if now.waiting else ""
                raise CheckFailed(f"Waited {self._wait_seconds:g} seconds for {what}. The job is {now.state}{cause}")
            await asyncio.sleep(LOOK_AGAIN_SECONDS)

    async def until(self, job: Job, what: str, holds: Callable[[Job], object], *, polling: bool = False) -> Job:
        """Wait until the condition holds. `polling` asks for polls, which are rare beside webhooks."""

        async def look() -> object:
            nonlocal job
            job = await self.client.get(job.job_id)
            if holds(job):
                return True
            if polling and job.waiting and job.waiting.on == "provider":
                await self.client.send(calls.steer(job.job_id, "poll"))
            return False

        await self.eventually(job, what, look)
        return job

    async def ended(self, job: Job, *, polling: bool = False) -> Job:
        return await self.until(job, "the job to end", lambda it: it.finished_at, polling=polling)

    async def fails(self, job: Job, code: str, *, polling: bool = False) -> Job:
        job = await self.ended(job, polling=polling)
        expect("The job's end", (job.state, job.error and job.error.code), ("failed", code))
        return job

    async def completes(self, job: Job, *, polling: bool = False) -> Job:
        """Expect the job to complete with every fetchable file, each state once, and one bill."""
        job = await self.ended(job, polling=polling)
        expect("The job's end", (job.state, job.error), ("completed", None))
        expect("Bills", len(self.sim.bills), len(self.job_ids))
        expect("The provider job is one that was billed", job.provider_job_id in self.sim.jobs, True)
        with TemporaryDirectory() as folder:
            paths = [await self.client.download(it, Path(folder, it.asset_id)) for it in job.output_assets]
            hashes = [hashlib.sha256(path.read_bytes()).hexdigest() for path in paths]
        made = self.sim.jobs[job.provider_job_id or ""]
        fetchable = [sha256 for index, sha256 in enumerate(made.file_sha256s) if index not in made.script.gone]
        expect("The stored files' hashes", hashes, fetchable)
        expect("Files reported as lost", len(job.files_lost), len(made.script.gone))
        expect("Fetches of a link that was only text", made.page_fetches, 0)
        ranks = [RANK[event.state] for event in (await self.timeline(job)).events if event.state]
        expect("The order of its states", ranks, sorted(set(ranks)))
        return job

    async def drops_late_webhook(self, job: Job, status: str) -> None:
        async def is_dropped() -> bool:
            return (await self.timeline(job)).duplicates_dropped > before

        before = (await self.timeline(job)).duplicates_dropped
        expect("The answer to a late webhook", await self.sim.send_webhook(job.provider_job_id or "", status), 200)
        await self.eventually(job, "a late webhook to be dropped", is_dropped)
        expect("The job after a late webhook", await self.client.get(job.job_id), job)

    async def timeline(self, job: Job) -> Timeline:
        return await self.client.send(calls.timeline(job.job_id))

    async def open_review(self, job: Job) -> Review | None:
        reviews = [review async for review in self.client.each(calls.reviews()) if review.job_id == job.job_id]
        return reviews[0] if reviews else None

    def call_times(self, kind: str) -> list[float]:
        return [at for at, called, _ in self.sim.calls if called == kind]
