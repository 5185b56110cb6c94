"""Passes webhooks on to the handler that had them before jobrelay, at least once and in order for each job.

The receiver seals each into its event, and the processor queues it in the ledger. They are not among a job's tasks,
because a webhook is forwarded even if it belongs to no job.
"""

import asyncio
import logging
import time
from contextlib import suppress

from jobrelay.adapters.base import Adapter
from jobrelay.adapters.resigning import Resigner
from jobrelay.ledger import forwards
from jobrelay.ledger.forwards import ForwardRow
from jobrelay.ledger.ledger import Ledger
from jobrelay.ledger.signals import task_topic
from jobrelay.net.hosts import HostRules
from jobrelay.net.http import CallFailed
from jobrelay.net.sealing import WebhookSealer
from jobrelay.runtime.batching import Pacer
from jobrelay.runtime.loops import Alarm, pause, repeat
from jobrelay.schemas.backoff import backoff_seconds
from jobrelay.schemas.errors import Unavailable
from jobrelay.schemas.names import forward_key
from jobrelay.storage.base import ObjectMissing, Store, read_whole

log = logging.getLogger(__name__)

CALLS_MAX = 32
RECHECK_SECONDS = 1
RETRY_SECONDS_MAX = 60
# A failed call keeps its place this long, which bounds the load on a handler that is down.
REST_SECONDS = 1
WARNING_GAP_SECONDS = 10
DROP_AT_ONCE = 1000


class Forwarder:
    def __init__(self, ledger: Ledger, store: Store, adapter: Adapter, url: str) -> None:
        settings = ledger.settings
        self._ledger = ledger
        self._store = store
        self._provider = adapter.name
        self._url = url
        self._client = adapter.client(HostRules.only_host_of(url), settings.callbacks.timeout_seconds)
        self._sealer = WebhookSealer(settings)
        self._resigner = Resigner(settings, adapter)
        self._lease_seconds = 2 * settings.callbacks.timeout_seconds + settings.timing.lease_seconds
        self._warn_at = 0.0

    async def run(self, stop: asyncio.Event) -> None:
        alarm, pacer, under_way = Alarm(), Pacer(), set[asyncio.Task[None]]()
        self._ledger.signals.subscribe(task_topic(forwards.FORWARD, self._provider), alarm)

        async def step() -> float:
            await pacer.wait()
            if free := CALLS_MAX - len(under_way):
                rows = await forwards.claim(self._ledger.database, self._provider, free, self._lease_seconds)
                pacer.count(len(rows), full=len(rows) == free)
                for row in rows:
                    under_way.add(delivery := deliveries.create_task(self._deliver(row, stop)))
                    delivery.add_done_callback(under_way.discard)
                    delivery.add_done_callback(lambda _: alarm.ring())
            return RECHECK_SECONDS

        async with asyncio.TaskGroup() as deliveries:
            await repeat(f"Forwarding ({self._provider})", step, alarm, stop)

    async def _deliver(self, first: ForwardRow, stop: asyncio.Event) -> None:
        """If a server of ours fails meanwhile, the lease runs out and the webhook is sent again."""
        database = self._ledger.database
        with suppress(Unavailable):
            taken = await self._send(first)
            # A handler may always fail on a report of progress, which must not keep the job's end from it.
            if not (taken or first.is_final) and (final := await forwards.final_after(database, first)):
                taken = await self._send(final)
            if taken is None:
                first_seconds = self._ledger.settings.timing.callback_retry_first_seconds
                seconds = backoff_seconds(first.tries, first_seconds, RETRY_SECONDS_MAX, seed=first.digest)
                await forwards.postpone(database, first, seconds)
                await pause(stop, REST_SECONDS)
            elif keys := await forwards.finish(database, taken):
                await self._store.delete(keys)

    async def _send(self, row: ForwardRow) -> ForwardRow | None:
        """Return the row if nothing more is to be done for it."""
        try:
            key = forward_key(row.provider, row.subject, row.digest)
            webhook = self._sealer.unseal(row.sealed or (await read_whole(self._store, key)).decode())
            if webhook is None:
                raise CallFailed("it was sealed under another secret_key")
            webhook = await self._resigner.for_try(webhook, row.tries)
            url = f"{self._url}?{webhook.query}" if webhook.query else self._url
            reply = await self._client.call("POST", url, webhook.headers, webhook.body, bytes_max=None)
            if not 200 <= reply.status < 300:
                raise CallFailed(f"the handler answered {reply.status}")
        except ObjectMissing:
            pass  # The same webhook has been delivered, or its job erased.
        except (CallFailed, Unavailable) as failure:
            if time.monotonic() >= self._warn_at:
                self._warn_at = time.monotonic() + WARNING_GAP_SECONDS
                log.warning("A webhook about %s of %s waits for forward_url: %s", row.subject, row.provider, failure)
            return None
        return row


async def give_up_on_old(ledger: Ledger, store: Store) -> int:
    """This covers accounts that no longer have a `forward_url` too. Returns how many it dropped."""
    count, keys = await forwards.drop_old(ledger.database, DROP_AT_ONCE)
    if count:
        log.error("Webhooks given up, because forward_url has not taken them in a day: %d.", count)
    if keys:
        await store.delete(keys)
    return count
