"""A provider account: its adapter, under the limits, holds and circuit breaker that all processes share."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from jobrelay.adapters.base import Adapter
from jobrelay.adapters.types import NotNow, Order, ProviderJob, Record, Rejected
from jobrelay.ledger import limits
from jobrelay.ledger.ledger import Ledger
from jobrelay.ledger.limits import Probe, Rate
from jobrelay.ledger.signals import task_topic
from jobrelay.lifecycle.facts import PollRequested
from jobrelay.net.http import CallFailed, NotSent
from jobrelay.runtime.batching import Batcher
from jobrelay.schemas.errors import Unavailable
from jobrelay.schemas.names import reference
from jobrelay.schemas.records import JobRecord
from jobrelay.workers.orders import load_input

log = logging.getLogger(__name__)

Result = TypeVar("Result")

FAILURES_TO_OPEN = 3
TOKEN_SECONDS_MAX = 10


class Account:
    def __init__(self, adapter: Adapter, ledger: Ledger) -> None:
        self.adapter = adapter
        self.name = adapter.name
        self.creates = Rate(
            self.name,
            "create",
            adapter.creates_per_second,
            adapter.account.jobs_in_flight_max,
            adapter.policy.timing.call_timeout_seconds,
        )
        self.reads = Rate(self.name, "read", adapter.reads_per_second)
        self._failed_in_a_row: set[str] = set()
        self._apply = ledger.apply
        self._database = ledger.database
        self._signals = ledger.signals
        self._queue_for_creates = asyncio.Lock()
        self._read_tokens = Batcher[None, limits.Grant | None](self._take_read_tokens)

    async def create(self, order: Order, quota: str | None, probe: Probe | None) -> Record:
        """Send a create whose token is paid. When a few in a row fail, the circuit opens for all processes."""
        try:
            if probe == "outage":
                await self._probe_for_free()
            record = await self.call(self.creates, self._send(order), probe, quota)
        except (Rejected, NotNow):
            self._failed_in_a_row.clear()
            raise
        except CallFailed as failure:
            # Each job counts once, so that one request which always fails does not hold up the others.
            if len(self._failed_in_a_row) < FAILURES_TO_OPEN:
                self._failed_in_a_row.add(order.reference.rpartition("-")[0])
            if probe or len(self._failed_in_a_row) >= FAILURES_TO_OPEN:
                log.warning("Holding the creates of %s, which is failing: %s", self.name, failure)
                # The first create to get through must be late enough to prove that the failed ones never landed.
                wait_seconds = self.adapter.policy.timing.settle_seconds + 1
                with suppress(Unavailable):
                    await limits.open_circuit(self._database, self.name, f"failing: {failure}", wait_seconds)
            raise
        self._failed_in_a_row.clear()
        return record

    async def _probe_for_free(self) -> None:
        """While a free call fails, no job needs to risk an uncertain create. A key may lack the right to that call."""
        try:
            with suppress(Rejected, NotNow):
                async with asyncio.timeout(self.adapter.policy.timing.call_timeout_seconds / 2):
                    await self.adapter.check_key()
        except (CallFailed, TimeoutError) as failure:
            raise NotSent(str(failure) or f"{self.name} does not answer.") from None

    async def _send(self, order: Order) -> Record:
        try:
            return await self.adapter.create(order)
        except Rejected as refusal:
            raise (NotSent(str(refusal)) if refusal.may_be_gateways else refusal) from None

    async def call(self, rate: Rate, call: Awaitable[Result], probe: Probe | None, quota: str | None = None) -> Result:
        """Make a call whose token is paid. A "not now" holds what it is about, and a probe's answer lifts a hold."""
        is_answered = False
        try:
            result = await call
            is_answered = True
            return result
        except NotNow as refusal:
            quota = quota if refusal.is_throttle else None
            is_answered = quota is not None
            log.warning(
                "Holding the %ss of %s: %s", rate.calls, f"{quota} at {self.name}" if quota else self.name, refusal
            )
            # If the hold is lost, the next refusal sets it. The caller must get this one either way.
            with suppress(Unavailable):
                await limits.hold(self._database, rate, str(refusal), refusal.retry_after_seconds, quota)
            raise
        except CallFailed as failure:
            # Reads back off job by job, so any answer lifts their hold.
            is_answered = isinstance(failure, Rejected) or (rate.calls == "read" and not isinstance(failure, NotSent))
            raise
        finally:
            if is_answered and probe:
                with suppress(Unavailable):
                    await limits.release(self._database, rate)
                    for kind in ("submit", "poll", "cancel"):
                        self._signals.emit(task_topic(kind, self.name), to_all=True)

    async def token_soon(self, rate: Rate) -> limits.Grant:
        """Wait for a create's token, but not through a pause or a long hold."""
        try:
            async with asyncio.timeout(TOKEN_SECONDS_MAX), self._queue_for_creates:
                return await self._tokens(rate, 1)
        except TimeoutError:
            raise NotSent(f"{self.name} is paused, held or busy.") from None

    async def _tokens(self, rate: Rate, wanted: int) -> limits.Grant:
        while not (grant := await self._take_tokens(rate, wanted)).count:
            await asyncio.sleep(min(grant.wait_seconds, 1))
        return grant

    async def _take_read_tokens(self, waiting: list[None]) -> list[limits.Grant | None]:
        """One transaction serves all the reads that wait, as far as the tokens go."""
        grant = await self._tokens(self.reads, len(waiting))
        return [grant if place < grant.count else None for place in range(len(waiting))]

    async def paced(self, call: Callable[[], Awaitable[Result]]) -> Result:
        """Wait for a read's token, then call."""
        while (grant := await self._read_tokens.submit(None)) is None:
            pass
        return await self.call(self.reads, call(), grant.probe)

    async def if_spare(self, call: Callable[[], Awaitable[Result]]) -> Result | None:
        """Make a read that no job depends on, if the account has reads to spare."""
        grant = await self._take_tokens(self.reads, 1, if_spare=True)
        return await self.call(self.reads, call(), grant.probe) if grant.count else None

    async def _take_tokens(self, rate: Rate, wanted: int, *, if_spare: bool = False) -> limits.Grant:
        async with self._database.transaction() as transaction:
            return await limits.take_tokens(transaction, rate, wanted, if_spare=if_spare)

    async def read(self, job: ProviderJob) -> Record:
        return await self.paced(lambda: self.adapter.read(job))

    async def poll_now(self, job_id: str) -> None:
        await self._apply(PollRequested(job_id))

    async def read_current(self, job: JobRecord) -> Record:
        return await self.read(self.about(job, job.row.provider_job_id or ""))

    def about(self, job: JobRecord, provider_job_id: str, attempt: int | None = None) -> ProviderJob:
        """The provider job that an attempt made, or may have made. By default, the current attempt."""
        row, attempt = job.row, attempt or job.row.attempt
        handle = create.handle if (create := job.create(attempt)) else None
        loading = partial(load_input, self._database, row)
        return ProviderJob(provider_job_id, row.model, handle, reference(row.job_id, attempt), loading)
