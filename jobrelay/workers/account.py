"""A provider account: its adapter, under the limits that all processes share."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from jobrelay.adapters.base import Adapter, NotNow, Record
from jobrelay.ledger import limits
from jobrelay.ledger.ledger import Ledger
from jobrelay.ledger.limits import Rate
from jobrelay.ledger.signals import task_topic
from jobrelay.runtime.http import CallFailed, NotSent
from jobrelay.schemas.errors import Unavailable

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
        self._queue_for_token = asyncio.Lock()

    async def heed(self, rate: Rate, call: Awaitable[Result], *, is_probe: bool) -> Result:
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

    async def paced(self, call: Callable[[], Awaitable[Result]]) -> Result:
        """Wait for a read token, then call."""
        async with self._queue_for_token:
            while True:
                async with self._database.transaction() as transaction:
                    grant = await limits.take_tokens(transaction, self.reads, 1)
                if grant.count:
                    break
                await asyncio.sleep(min(grant.wait_seconds, 1))
        return await self.heed(self.reads, call(), is_probe=grant.is_probe)

    async def read(self, provider_job_id: str) -> Record:
        return await self.paced(lambda: self.adapter.read(provider_job_id))
