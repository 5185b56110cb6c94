"""Moves the outbox into Kafka exactly once, and keeps the ledger in step with what it has published.

docs/guarantees.md explains the protocol. Before each new producer is used, the ledger is checked against Kafka's
marker. Only that check opens the ledger on a server that has restarted, and a ledger that is behind is recovered first.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from jobrelay.kafka.transactions import TransactionalWriter
from jobrelay.ledger import outbox
from jobrelay.ledger.ledger import Ledger
from jobrelay.ledger.signals import OUTBOX
from jobrelay.ledger.stats import jobs_with_states
from jobrelay.runtime.batching import Pacer
from jobrelay.runtime.loops import Alarm, repeat
from jobrelay.schemas.errors import Unavailable
from jobrelay.schemas.marker import Marker
from jobrelay.schemas.names import new_id
from jobrelay.settings import Settings
from jobrelay.streams.fit import check_ledger, save_log_offsets
from jobrelay.telemetry.endings import note_endings
from jobrelay.telemetry.tracer import Tracer

log = logging.getLogger(__name__)

LEASE_SECONDS_MAX = 6
IDLE_SECONDS = 1
OUT_OF_STEP_SECONDS = 0.2
SAVE_OFFSETS_SECONDS = 10


class Publisher:
    def __init__(self, settings: Settings, ledger: Ledger, recover: Callable[[str], Awaitable[object]]) -> None:
        self._kafka = settings.kafka
        self._ledger = ledger
        self._database = ledger.database
        self._lease_seconds = min(settings.timing.lease_seconds, LEASE_SECONDS_MAX)
        self._holder = new_id("publisher")
        self._leads = False
        self._recover = recover
        self._is_behind = False
        self._upkeep = Alarm()
        self._has_news = True
        self._saved_at = time.monotonic()
        self._alarm = Alarm()
        self._pacer = Pacer(items_per_job=5)
        self._session: tuple[TransactionalWriter, Marker] | None = None
        load = partial(jobs_with_states, ledger.database)
        self._tracer = Tracer(settings.telemetry, load) if settings.telemetry.otlp_endpoint else None

    async def run(self, stop: asyncio.Event) -> None:
        """The lease only keeps two publishers from fencing each other in turn. Safety rests on the fencing."""
        finished = asyncio.Event()
        async with asyncio.TaskGroup() as group:
            group.create_task(repeat("The publisher's lease", self._keep_lease, Alarm(), finished))
            group.create_task(repeat("The ledger's upkeep", self._keep_up, self._upkeep, stop, endless=True))
            if self._tracer:
                group.create_task(self._tracer.run(finished))
            await repeat("The publisher", self._step, self._alarm, stop)
            finished.set()
        self._session = None
        if self._leads:
            with suppress(Unavailable):
                await outbox.hold_lease(self._database, self._holder, 0)

    async def _keep_lease(self) -> float:
        led, self._leads = (
            self._leads,
            await outbox.hold_lease(self._database, self._holder, self._lease_seconds),
        )
        if not self._leads:
            self._ledger.signals.unsubscribe(OUTBOX, self._alarm)
        elif not led:
            self._ledger.signals.subscribe(OUTBOX, self._alarm)
            self._alarm.ring()
        return self._lease_seconds / 4

    async def _step(self) -> float:
        if not self._leads or self._is_behind:
            self._session = None
            return IDLE_SECONDS
        self._session = self._session or await self._connect()
        if self._session is None:
            return 5 * IDLE_SECONDS
        writer, committed = self._session
        await self._pacer.wait()
        try:
            batch = await outbox.next_batch(self._database, self._holder, committed)
        except outbox.OutOfStep:
            self._session = None
            return OUT_OF_STEP_SECONDS
        if batch is None:
            return IDLE_SECONDS
        # Unless the commit plainly succeeds, this producer is never used again:
        # its delayed commit request could land on a later transaction.
        self._session = None
        await asyncio.to_thread(writer.commit, batch.events, batch.marker)
        self._session = writer, batch.marker
        self._has_news = True
        note_endings(batch.events, self._tracer)
        self._pacer.count(len(batch.events), full=batch.is_full)
        return 0 if batch.is_full else IDLE_SECONDS

    async def _keep_up(self) -> float:
        """A recovery may take minutes, so it runs beside the step that `/healthz` watches."""
        if self._is_behind:
            try:
                log.warning("The ledger may be behind the log, as after a failover or a restore. Recovering it.")
                await self._recover(self._holder)
            finally:
                self._is_behind = False
                self._alarm.ring()
        elif self._session and self._has_news and time.monotonic() >= self._saved_at + SAVE_OFFSETS_SECONDS:
            self._has_news, self._saved_at = False, time.monotonic()
            await save_log_offsets(self._database, self._kafka)
        return SAVE_OFFSETS_SECONDS

    async def _connect(self) -> tuple[TransactionalWriter, Marker] | None:
        """Fence first, then read: after that, no earlier transaction can change what the marker says."""
        ledger_id = (await outbox.position(self._database)).sealed.ledger_id
        writer = await asyncio.to_thread(TransactionalWriter, self._ledger.settings, ledger_id)
        verdict, marker, position = await check_ledger(self._database, self._kafka)
        if verdict != "fits":
            self._is_behind = verdict == "behind"
            self._upkeep.ring()
            return None
        if marker is None:
            # Before any batch is sealed, so that from now on a missing marker always means a lost topic.
            marker = position.sealed
            await asyncio.to_thread(writer.commit, [], marker)
        return writer, marker
