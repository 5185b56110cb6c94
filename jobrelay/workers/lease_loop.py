"""The one loop behind every task: it claims due tasks, runs a handler on each, and commits the handler's report.

It renews the leases of slow tasks, and keeps a report until the ledger has taken it. If the process dies or freezes,
its leases run out and another loop takes over. The old lease id then no longer matches, so a late report is ignored.
"""

import asyncio
import logging
import re
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from functools import cache

from jobrelay.ledger.claims import Claim
from jobrelay.ledger.database import BadData
from jobrelay.ledger.leases import INPUT_BYTES_MAX, Lanes, claim_tasks, renew_leases
from jobrelay.ledger.ledger import Ledger
from jobrelay.ledger.limits import Rate
from jobrelay.ledger.signals import task_topic
from jobrelay.lifecycle.facts import CallbackAnswered, Fact, Polled, Postponed, Report, RuleFailed
from jobrelay.runtime.batching import Pacer
from jobrelay.runtime.loops import Alarm, despite_outages, repeat
from jobrelay.schemas.errors import JobrelayError
from jobrelay.schemas.states import TaskKind
from jobrelay.schemas.text import clean_message
from jobrelay.telemetry import metrics

log = logging.getLogger(__name__)

SLOW_SECONDS = 2
ACTIVE_MAX = 1024  # This counts slow tasks too.
# Every job has these two tasks, so the commit that makes one due may lease it at once. See `Handover`.
HANDED_OVER: tuple[TaskKind, ...] = ("submit", "copy")

Handler = Callable[[Claim], Awaitable[Report]]


def _outcome(report: Fact) -> str:
    if (type(report) is Polled and report.error) or (type(report) is CallbackAnswered and not report.delivered):
        return "call_failed"
    return _name_of(type(report))


@cache
def _name_of(report: type[Fact]) -> str:
    """`CreateAccepted` as `create_accepted`."""
    return re.sub(r"\B(?=[A-Z])", "_", report.__name__).lower()


class LeaseLoop:
    """`handle` is None for a kind of task that `decide` settles as it is claimed."""

    def __init__(
        self,
        ledger: Ledger,
        provider: str,
        kind: TaskKind,
        handle: Handler | None,
        *,
        lease_seconds: float,
        rate: Rate | None = None,
        concurrency: int = 512,
        lane_concurrency: int | None = None,
    ) -> None:
        self.name = f"{kind} ({provider})"
        self._ledger = ledger
        self._provider = provider
        self._kind: TaskKind = kind
        self._handle = handle
        self._lease_seconds = lease_seconds
        self.rate = rate
        self._concurrency = concurrency
        self._lane_concurrency = lane_concurrency
        self._alarm = Alarm()
        self._pacer = Pacer()
        self._was_full = False
        self._is_caught_up = False
        self._reserved = 0
        self._input_bytes = 0
        self._active: dict[asyncio.Task[None], tuple[Claim, float]] = {}

    async def run(self, stop: asyncio.Event) -> None:
        """After `stop`, it claims nothing more and finishes what it holds."""
        topic = task_topic(self._kind, self._provider)
        self._ledger.signals.subscribe(topic, self._alarm)
        if self._kind in HANDED_OVER:
            self._ledger.local_loops[self._kind, self._provider] = self
        renewing = asyncio.create_task(self._keep_leases())

        async def step() -> float:
            if renewing.done():
                renewing.result()  # Without renewals, every slow task would be done twice.
            return await self.run_once()

        try:
            await repeat(f"The {self.name} loop", step, self._alarm, stop)
            self._ledger.signals.unsubscribe(topic, self._alarm)
            self._is_caught_up = False
            while self._reserved:
                await asyncio.sleep(0.01)
            if self._active:
                await asyncio.wait(self._active)
        finally:
            # After a reload, the place is its successor's.
            if self._ledger.local_loops.get((self._kind, self._provider)) is self:
                del self._ledger.local_loops[self._kind, self._provider]
            unfinished = [renewing, *self._active]
            for task in unfinished:
                task.cancel()
            await asyncio.wait(unfinished)

    async def run_once(self) -> float:
        await self._pacer.wait()
        room, lanes = self._room(), self._lanes()
        self._was_full = room <= 0 or bool(lanes.busy)
        if room <= 0:
            self._is_caught_up = False
            return SLOW_SECONDS / 4
        claims = await claim_tasks(self._ledger, self._provider, self._kind, room, self.rate, lanes)
        self._is_caught_up = claims.left_none
        self._pacer.count(len(claims.leased), full=len(claims.leased) == room)
        self._start(claims.leased)
        return claims.wait_seconds

    def reserve(self, wanted: int) -> int:
        unshared = ACTIVE_MAX // 2 - len(self._active) - self._reserved  # Beyond these, lanes must take turns.
        count = max(0, min(wanted, self._room(), unshared)) if self._is_caught_up else 0
        self._reserved += count
        return count

    def take(self, claims: Sequence[Claim], reserved: int, *, left_some: bool) -> None:
        self._reserved -= reserved
        self._is_caught_up &= not left_some
        self._start(claims)

    def abandon(self, commit: asyncio.Event) -> None:
        for task, (claim, _) in self._active.items():
            if claim.commit is commit:
                task.cancel()

    def _start(self, claims: Sequence[Claim]) -> None:
        claimed_at = time.monotonic()
        if self._handle:
            for claim in claims:
                task = asyncio.create_task(self._work(self._handle, claim))
                self._active[task] = claim, claimed_at
                self._input_bytes += len(claim.input or "")
                task.add_done_callback(self._finished)

    def _room(self) -> int:
        """A slow task stops counting against the limit, so that stalled ones hold up no others."""
        if self._input_bytes >= INPUT_BYTES_MAX:
            return 0
        slow_before = time.monotonic() - SLOW_SECONDS
        recent = sum(since > slow_before for _, since in self._active.values())
        return min(self._concurrency - recent, ACTIVE_MAX - len(self._active)) - self._reserved

    def _lanes(self) -> Lanes:
        """No lane may hold more places than are left for the others, so slow tasks never fill the loop."""
        free = ACTIVE_MAX - len(self._active)
        share = min(self._lane_concurrency or ACTIVE_MAX, free)
        lanes = [task.lane for claim, _ in self._active.values() if (task := claim.job.task(self._kind)) and task.lane]
        busy = [lane for lane, count in Counter(lanes).items() if count >= share]
        # A tenant's lanes all start with its name.
        busy += [tenant for tenant, count in Counter(it.partition(" ")[0] for it in lanes).items() if count >= free]
        return Lanes(max(1, min(share, free // 2)), busy)

    def _finished(self, task: asyncio.Task[None]) -> None:
        claim, _ = self._active.pop(task)
        self._input_bytes -= len(claim.input or "")
        if not task.cancelled() and (error := task.exception()):
            # Its lease runs out, and the task falls due again.
            log.error("Could not record the %s of %s", self.name, claim.job_id, exc_info=error)
        if self._was_full:
            self._alarm.ring()

    async def _work(self, handle: Handler, claim: Claim) -> None:
        try:
            report = await handle(claim)
        except JobrelayError as error:
            log.warning("The %s of %s will be tried again: %s", self.name, claim.job_id, error)
            report = Postponed(claim.job_id, claim.lease_id, clean_message(str(error)))
        except Exception as error:
            log.exception("The %s of %s failed", self.name, claim.job_id)
            report = Postponed(claim.job_id, claim.lease_id, f"internal error ({type(error).__name__}); see the log")
        await claim.committed()
        try:
            await self._commit(report)
        except BadData as error:
            log.error("The ledger refuses the %s of %s: %s", self.name, claim.job_id, error)
            await self._commit(RuleFailed(claim.job_id, report, type(error).__name__))

    async def _commit(self, report: Report | RuleFailed) -> None:
        """A report may be the only trace of a paid call, so it is kept until the ledger is back."""
        await despite_outages(self.name, lambda: self._ledger.apply(report))
        outcome = _outcome(report)
        metrics.tasks(self._provider, self._kind, outcome).inc()
        log.debug("The %s of %s: %s", self.name, report.job_id, outcome)

    async def _keep_leases(self) -> None:
        interval = self._lease_seconds / 4
        while True:
            await asyncio.sleep(interval)
            old = [claim for claim, since in self._active.values() if time.monotonic() - since >= interval]
            try:
                if old:
                    await renew_leases(self._ledger, old, self._lease_seconds)
            except JobrelayError as error:
                log.warning("The %s loop could not renew its leases: %s", self.name, error)
