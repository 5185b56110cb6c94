"""Reads, closes and cancels groups of jobs."""

import asyncio

from jobrelay.ledger import fit, groups, reads
from jobrelay.ledger.ledger import Ledger
from jobrelay.ledger.reads import JobFilter
from jobrelay.schemas.actions import digest
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.groups import Group, group_key
from jobrelay.schemas.stats import OPEN_STATES
from jobrelay.schemas.views import ApiKey
from jobrelay.service.actions import unless_routine
from jobrelay.service.jobs import Jobs
from jobrelay.service.waiter import Waiter
from jobrelay.workers.notifier import check_callback_url

CANCELS_AT_ONCE = 250


class Groups:
    def __init__(self, ledger: Ledger, jobs: Jobs, waiter: Waiter) -> None:
        self._ledger = ledger
        self._database = ledger.database
        self._jobs = jobs
        self._waiter = waiter

    async def get(self, tenant: str, name: str, wait_seconds: float = 0) -> Group:
        """Wait for the group's end, for up to `wait_seconds`, and return the group as it is then."""
        try:
            group = await groups.read(self._database, tenant, name)
        except Refusal:
            fit.require_current(await fit.is_current(self._database))  # A recovery may yet bring its jobs back.
            raise
        if group.ended_at or not wait_seconds:
            return group
        await self._waiter.wait(group_key(tenant, name), wait_seconds)
        return await self.get(tenant, name)

    async def close(self, tenant: str, name: str, callback_url: str | None, caller: ApiKey) -> None:
        if callback_url:
            check_callback_url(callback_url, self._ledger.settings.callbacks)
        action = unless_routine(caller, "group.close", tenant, digest(name))
        await groups.close(self._ledger, tenant, name, callback_url, action)

    async def cancel(self, tenant: str, name: str, callback_url: str | None, caller: ApiKey) -> None:
        """It is closed first, so that no job joins it after the others were canceled."""
        await self.close(tenant, name, callback_url, caller)
        wanted, before = JobFilter(tenant=tenant, group=name, states=OPEN_STATES), None
        while job_ids := await reads.list_job_ids(self._database, wanted, before, CANCELS_AT_ONCE):
            jobs = await reads.load_jobs(self._database, job_ids)
            await asyncio.gather(*(self._jobs.cancel(job, caller) for job in jobs.values()))
            before = job_ids[-1]
