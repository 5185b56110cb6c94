"""Delivers the callbacks of ended groups, signed and retried as a job's are."""

import asyncio
from collections import Counter
from contextlib import suppress
from functools import partial

from jobrelay.ledger import groups
from jobrelay.ledger.groups import Callback
from jobrelay.ledger.ledger import Ledger
from jobrelay.ledger.signals import GROUP_CALLBACKS
from jobrelay.lifecycle.rules.callbacks import next_wait
from jobrelay.runtime.loops import Alarm, repeat
from jobrelay.schemas.errors import Unavailable
from jobrelay.schemas.groups import group_event_id
from jobrelay.workers.notifier import CALLS_PER_HOST, Notifier

LOOK_SECONDS = 1


class GroupCallbacks:
    def __init__(self, ledger: Ledger, notifier: Notifier) -> None:
        self._ledger = ledger
        self._notifier = notifier
        self._alarm = Alarm()
        self._calls = Counter[str]()  # By tenant, so that one whose endpoint hangs holds up no other.

    async def run(self, stop: asyncio.Event) -> None:
        self._ledger.signals.subscribe(GROUP_CALLBACKS, self._alarm)
        async with asyncio.TaskGroup() as calls:
            await repeat("The groups' callbacks", partial(self._claim, calls), self._alarm, stop)

    async def _claim(self, calls: asyncio.TaskGroup) -> float:
        settings = self._ledger.settings
        # A call may wait for one round of others to its host.
        lease_seconds = 2 * settings.callbacks.timeout_seconds + settings.timing.lease_seconds
        busy = [tenant for tenant, count in self._calls.items() if count >= CALLS_PER_HOST]
        claimed = await groups.claim_callbacks(self._ledger.database, CALLS_PER_HOST, lease_seconds, busy)
        for callback in claimed:
            self._calls[callback.tenant] += 1
            calls.create_task(self._deliver(callback))
        return 0 if len(claimed) == CALLS_PER_HOST else LOOK_SECONDS

    async def _deliver(self, callback: Callback) -> None:
        key, tenant, url, event, tries = callback
        with suppress(Unavailable):  # Its lease runs out, and it is sent again.
            answer = await self._notifier.deliver(tenant, url, group_event_id(key), event.encode(), (key, ""))
            wait = next_wait(answer, tries, self._ledger.settings.timing)
            verdict = "delivered" if answer.delivered else "given up" if wait is None else "failed"
            outcome = f"{verdict} on try {tries}: {answer.outcome}"
            await groups.record_callback(self._ledger.database, callback, outcome, wait)
        self._calls[tenant] -= 1
        self._alarm.ring()
