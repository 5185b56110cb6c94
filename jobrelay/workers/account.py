"""A provider account: its adapter, under the limits that all processes share."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from jobrelay.adapters.base import Adapter
from jobrelay.adapters.types import NotNow, ProviderJob, Record
from jobrelay.ledger import limits
from jobrelay.ledger.ledger import Ledger
from jobrelay.ledger.limits import Rate
from jobrelay.ledger.signals import task_topic
from jobrelay.net.http import CallFailed, NotSent
from jobrelay.schemas.errors import Unavailable
from jobrelay.schemas.names import reference
from jobrelay.schemas.records import JobRecord
from jobrelay.workers.orders import load_input

log = logging.getLogger(__name__)

Result = TypeVar("Result")


class Account:
    def __init__(self, adapter: Adapter, ledger: Ledger) -> None:
        self.adapter = adapter
        self.name = adapter.name
        self.creates = Rate(self.name, "create", adapter.creates_per_second, adapter.account.jobs_in_flight_max)
        self.reads = Rate(self.name, "read", adapter.reads_per_second)
        self._database = ledger.database
        self._signals = ledger.signals
        self._queues_for_tokens: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def call(self, rate: Rate, call: Awaitable[Result], *, is_probe: bool) -> Result:
        """Make a call whose token is paid. A "not now" holds the account; any other answer to a probe frees it."""
        answered = False
        try:
            result = await call
            answered = True
            return result
        except NotNow as refusal:
            log.warning("Holding the %ss of %s: %s", rate.calls, self.name, refusal)
            # If the hold is lost, the next refusal sets it. The caller must get this one either way.
            with suppress(Unavailable):
                await limits.hold(self._database, rate, str(refusal), refusal.retry_after_seconds)
            raise
        except CallFailed as failure:
            answered = not isinstance(failure, NotSent)
            raise
        finally:
            if answered and is_probe:
                with suppress(Unavailable):
                    await limits.release(self._database, rate)
                    for kind in ("submit", "poll", "cancel"):
                        self._signals.emit(task_topic(kind, self.name), to_all=True)

    async def paced(self, call: Callable[[], Awaitable[Result]], rate: Rate | None = None) -> Result:
        """Wait for a token, by default a read's, then call."""
        rate = rate or self.reads
        async with self._queues_for_tokens[rate.calls]:
            while not (grant := await self._take_token(rate)).count:
                await asyncio.sleep(min(grant.wait_seconds, 1))
        return await self.call(rate, call(), is_probe=grant.is_probe)

    async def if_spare(self, call: Callable[[], Awaitable[Result]]) -> Result | None:
        """A read that no job depends on."""
        grant = await self._take_token(self.reads, if_spare=True)
        return await self.call(self.reads, call(), is_probe=grant.is_probe) if grant.count else None

    async def _take_token(self, rate: Rate, *, if_spare: bool = False) -> limits.Grant:
        async with self._database.transaction() as transaction:
            return await limits.take_tokens(transaction, rate, 1, if_spare=if_spare)

    async def read(self, job: ProviderJob) -> Record:
        return await self.paced(lambda: self.adapter.read(job))

    async def read_current(self, job: JobRecord) -> Record:
        return await self.read(self.about(job, job.row.provider_job_id or ""))

    def about(self, job: JobRecord, provider_job_id: str, attempt: int | None = None) -> ProviderJob:
        """The provider job that an attempt made, or may have made. By default, the current attempt."""
        row, attempt = job.row, attempt or job.row.attempt
        handle = create.handle if (create := job.create(attempt)) else None
        loading = partial(load_input, self._database, row)
        return ProviderJob(provider_job_id, row.model, handle, reference(row.job_id, attempt), loading)
