"""Holds callers until their jobs end. One query checks on all the jobs that are waited for.

A job may end between a caller's read and its wait, so every new wait triggers a check. A signal from another process
may be lost, so the check also repeats every second.
"""

import asyncio
from contextlib import suppress

from jobrelay.ledger import reads
from jobrelay.ledger.ledger import Ledger
from jobrelay.ledger.signals import JOB_MOVED
from jobrelay.runtime.batching import Pacer
from jobrelay.runtime.loops import IDLE_SECONDS, Alarm, repeat
from jobrelay.service.awaited import AwaitedJobs

RECHECK_SECONDS = 1
# A check costs about as much for this many waiting callers as a write does for one job.
WAITERS_PER_JOB = 40


class Waiter:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._waiting: dict[str, dict[asyncio.Event, int | None]] = {}
        self._alarm = Alarm()
        self._pacer = Pacer(items_per_job=WAITERS_PER_JOB)
        self.awaited = AwaitedJobs(ledger)
        self.stopped = False

    async def wait(self, job_id: str, seconds: float, after_entry: int | None = None) -> None:
        """Returns when the job has ended or passed `after_entry`, the time is up, or the process is stopping."""
        if self.stopped:
            return
        moved = asyncio.Event()
        waiters = self._waiting.setdefault(job_id, {})
        waiters[moved] = after_entry
        self._alarm.ring()  # It may have ended since the caller looked.
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await moved.wait()
        finally:
            del waiters[moved]
            if not waiters:
                del self._waiting[job_id]

    async def run(self, stop: asyncio.Event) -> None:
        self._ledger.signals.subscribe(JOB_MOVED, self._alarm)
        async with asyncio.TaskGroup() as group:
            marking = group.create_task(self.awaited.run(stop))
            await repeat("The waiter", self._release_ended, self._alarm, stop)
            marking.cancel()
        self.stopped = True
        self._release([(job_id, True, 0) for job_id in self._waiting])

    async def _release_ended(self) -> float:
        if not self._waiting:
            return IDLE_SECONDS
        self._ledger.signals.want(JOB_MOVED)
        self.awaited.note(self._waiting)
        await self._pacer.wait()
        self._pacer.count(len(self._waiting))
        self._release(await reads.job_progress(self._ledger.database, list(self._waiting)))
        return RECHECK_SECONDS

    def _release(self, progress: list[tuple[str, bool, int]]) -> None:
        for job_id, has_ended, last_entry in progress:
            for moved, after_entry in self._waiting.get(job_id, {}).items():
                if has_ended or (after_entry is not None and last_entry > after_entry):
                    moved.set()
