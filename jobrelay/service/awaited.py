"""Tells the ledger which jobs a caller is waiting for, so that their status is read sooner.

A mark lasts for seconds and is renewed while the caller waits. Where webhooks bring the end, nothing is written.
"""

import asyncio
import time
from collections.abc import Iterable
from itertools import takewhile

from jobrelay.ledger.ledger import Ledger
from jobrelay.ledger.survey import open_jobs_among
from jobrelay.lifecycle.facts import Awaited
from jobrelay.runtime.loops import IDLE_SECONDS, Alarm, repeat

MARK_SECONDS = 15
RENEW_SECONDS = 10


class AwaitedJobs:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        policies = {name: ledger.policy_of(name) for name in ledger.settings.providers}
        self._polled_accounts = [name for name, it in policies.items() if it.can_read and not it.has_webhooks]
        self._noted_at: dict[str, float] = {}  # The oldest comes first.
        self._unmarked: set[str] = set()
        self._alarm = Alarm()

    def note(self, job_ids: Iterable[str]) -> None:
        if not self._polled_accounts:
            return
        now = time.monotonic()
        for job_id in job_ids:
            if job_id not in self._noted_at:
                self._noted_at[job_id] = now
                self._unmarked.add(job_id)
                self._alarm.ring()

    async def run(self, stop: asyncio.Event) -> None:
        await repeat("The marking of awaited jobs", self._mark, self._alarm, stop)

    async def _mark(self) -> float:
        stale_before = time.monotonic() - RENEW_SECONDS
        for job_id in list(takewhile(lambda it: self._noted_at[it] < stale_before, self._noted_at)):
            del self._noted_at[job_id]
        if job_ids := list(self._unmarked):
            self._unmarked.clear()
            job_ids = await open_jobs_among(self._ledger.database, job_ids, self._polled_accounts)
            # A mark that is lost only leaves its job to the usual reads.
            marks = (self._ledger.apply(Awaited(it, MARK_SECONDS)) for it in job_ids)
            await asyncio.gather(*marks, return_exceptions=True)
        return 1 if self._noted_at else IDLE_SECONDS
