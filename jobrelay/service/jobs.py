"""Reads and steers existing jobs. A job of another tenant gets the same 404 as one that does not exist."""

import re
from collections.abc import AsyncIterator, Awaitable, Sequence

from jobrelay.ledger import fit, limits, reads, routes
from jobrelay.ledger.ledger import Ledger, no_such_job
from jobrelay.ledger.reads import JobFilter
from jobrelay.lifecycle.facts import CallbackRequested, CancelRequested, PollRequested
from jobrelay.runtime.batching import CALLER_GAP_SECONDS, Batcher, Pacer
from jobrelay.schemas.errors import Refusal, Unavailable
from jobrelay.schemas.names import JOB_ID_PATTERN
from jobrelay.schemas.records import JobRecord
from jobrelay.schemas.render import render_job, render_operation
from jobrelay.schemas.views import ApiKey, Job, JobEvent, Page, Timeline, Waiting
from jobrelay.service.access import may_see_job, visible_tenant
from jobrelay.service.actions import unless_routine
from jobrelay.service.assets import Assets
from jobrelay.service.paging import page_of
from jobrelay.service.viewer import Viewer
from jobrelay.service.waiter import Waiter

QUIET_SECONDS = 15
_JOB_ID = re.compile(JOB_ID_PATTERN)


class Jobs:
    def __init__(self, ledger: Ledger, waiter: Waiter, assets: Assets, api_url: str) -> None:
        self._ledger = ledger
        self._database = ledger.database
        self._waiter = waiter
        self._assets = assets
        self._api_url = api_url
        self._loads = Batcher[str, JobRecord](self._load_together, pacer=Pacer(gap_seconds_max=CALLER_GAP_SECONDS))

    async def _load_together(self, job_ids: list[str]) -> list[JobRecord | Exception]:
        found = await reads.load_jobs(self._database, job_ids)
        if len(found) < len(set(job_ids)) and not await fit.is_current(self._database):
            raise Unavailable("The ledger is being recovered, and may not have this job yet")
        return [found.get(job_id) or no_such_job(job_id) for job_id in job_ids]

    def load(self, job_id: str) -> Awaitable[JobRecord]:
        """Load a job without checking its tenant. Concurrent calls share one query."""
        return self._loads.submit(job_id)

    async def get(self, caller: ApiKey, job_id: str) -> JobRecord:
        job = await self.load(job_id) if _JOB_ID.fullmatch(job_id) else None
        if job is None or not may_see_job(caller, job.row):
            raise no_such_job(job_id)
        return job

    async def settled(self, job: JobRecord, wait_seconds: float) -> JobRecord:
        """Wait for the job's end, for up to `wait_seconds`, and return the job as it is then."""
        if job.row.finished_at or not wait_seconds:
            return job
        await self._waiter.wait(job.row.job_id, wait_seconds)
        return await self.load(job.row.job_id)

    def render(self, job: JobRecord) -> Job:
        return render_job(job, self._api_url)

    async def explain(self, jobs: Sequence[JobRecord], viewer: Viewer | None = None) -> list[Job]:
        """Render jobs, and name a stopped account as what an unsent job waits on."""
        views = [self.render(job) for job in jobs]
        if unsent := [pair for pair in zip(jobs, views, strict=True) if pair[0].task("submit")]:
            stops = await limits.stopped_accounts(self._database, {view.provider for _, view in unsent})
            holds = await limits.held_quotas(self._database)
            for job, view in unsent:
                if stop := stops.get(view.provider) or holds.get((view.provider, job.row.quota or "")):
                    view.waiting = Waiting("provider_account", stop.next_try_at, stop.reason)
        return list(map(viewer.job, jobs, views)) if viewer else views

    async def list_jobs(self, caller: ApiKey, wanted: JobFilter, cursor: str | None, limit: int) -> Page[Job]:
        return await self.list_for(Viewer(caller, self._assets, wants_links=False), wanted, cursor, limit)

    async def list_for(self, viewer: Viewer, wanted: JobFilter, cursor: str | None, limit: int) -> Page[Job]:
        narrowed = viewer.narrowed(wanted)
        job_ids = await reads.list_job_ids(self._database, narrowed, cursor, limit + 1) if narrowed else []
        page = page_of(job_ids, limit)
        found = await reads.load_jobs(self._database, page.items)
        return Page(await self.explain([found[it] for it in page.items if it in found], viewer), page.next_cursor)

    async def timeline(self, job: JobRecord) -> Timeline:
        events = await reads.timeline(self._database, job.row.job_id)
        return Timeline(events, [render_operation(operation) for operation in job.operations], job.row.duplicates)

    async def follow(self, job_id: str, after: int) -> AsyncIterator[JobEvent | JobRecord | None]:
        """Yield the timeline's entries after `after` as they come, and then the ended job.

        None means that nothing has happened for a while, so that the caller can send a keep-alive.
        """
        while not self._waiter.stopped:
            job = await self.load(job_id)
            events = await reads.timeline(self._database, job_id, after)
            for event in events:
                yield event
            if not events:
                yield None
            if job.row.finished_at:
                yield job
                return
            after = events[-1].id if events else after
            await self._waiter.wait(job_id, QUIET_SECONDS, after)

    async def resend_callback(self, job: JobRecord, caller: ApiKey) -> JobRecord:
        action = unless_routine(caller, "callback.resend", job.row.tenant, job.row.job_id)
        return await self._ledger.apply(CallbackRequested(job.row.job_id), action)

    async def cancel(self, job: JobRecord, caller: ApiKey) -> JobRecord:
        if job.row.route and not job.row.latch:
            for shadow_id in await routes.shadow_ids(self._database, job.row.job_id):
                await self._ledger.apply(CancelRequested(shadow_id))
        action = unless_routine(caller, "job.cancel", job.row.tenant, job.row.job_id)
        return await self._ledger.apply(CancelRequested(job.row.job_id), action)

    async def poll(self, job: JobRecord, caller: ApiKey) -> JobRecord:
        action = unless_routine(caller, "job.poll", job.row.tenant, job.row.job_id)
        return await self._ledger.apply(PollRequested(job.row.job_id), action)

    async def current(self, caller: ApiKey, source_id: str, action: str, tenant: str | None) -> JobRecord:
        """Return the result of the source's highest version. An older version is never returned in its place."""
        job_id = await reads.current_job_id(
            self._database, visible_tenant(caller, tenant) or caller.tenant, source_id, action
        )
        if job_id is None:
            raise Refusal(404, "source_not_found", f"No job has this source and the action {action!r}.")
        job = await self.get(caller, job_id)
        row = job.row
        if row.superseded:  # A higher version came between the two reads.
            return await self.current(caller, source_id, action, tenant)
        if row.erased_at:
            raise Refusal(404, "no_current_result", f"The highest version's job, {job_id}, was erased.", job_id=job_id)
        if row.state != "completed":
            detail = f"The highest version, {row.source_version}, has no result: {job_id} is {row.state}."
            raise Refusal(404, "no_current_result", detail, job_id=job_id, state=row.state)
        return job
