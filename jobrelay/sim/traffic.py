"""Keeps an account in use at the end of a run, since only a later job can prove that a lost create made nothing."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from jobrelay.client import AsyncClient, Job, calls

JOB_SECONDS_MAX = 90


@asynccontextmanager
async def later_jobs(client: AsyncClient, provider: str, model: str, name: str = "later") -> AsyncIterator[list[Job]]:
    """Submit an ordinary job each second while some create is uncertain. Yields the list of those jobs."""
    jobs: list[Job] = []
    done = asyncio.Event()

    async def submit_while_needed() -> None:
        while not done.is_set():
            creating = [job async for job in client.each(calls.jobs(state="creating"))]
            if any(job.waiting and job.waiting.on in ("lookup", "review") for job in creating):
                key = f"{name}-{len(jobs)}"
                jobs.append(await client.submit(provider, model, {"prompt": key}, key=key))
            await asyncio.sleep(1)

    submitting = asyncio.create_task(submit_while_needed())
    try:
        yield jobs
        # These jobs meet faults too, and may need later ones in turn.
        for job in jobs:
            with suppress(TimeoutError):
                await client.wait(job.job_id, JOB_SECONDS_MAX)
    finally:
        done.set()
        await submitting
