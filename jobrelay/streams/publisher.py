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
from typing import NamedTuple

from jobrelay.kafka.identity import Topics, describe_topics
from jobrelay.kafka.topics import private_topic
from jobrelay.kafka.transactions import TransactionalWriter
from jobrelay.ledger import outbox
from jobrelay.ledger.ledger import Ledger
from jobrelay.ledger.signals import OUTBOX
from jobrelay.ledger.stats import jobs_with_states
from jobrelay.ledger.waiting import Routing
from jobrelay.runtime.batching import Pacer
from jobrelay.runtime.loops import Alarm, repeat
from jobrelay.schemas.errors import Unavailable
from jobrelay.schemas.marker import Marker
from jobrelay.schemas.names import new_id
from jobrelay.settings import Settings
from jobrelay.streams.blockages import HangingTransactions, settle_doubts
from jobrelay.streams.fit import check_ledger, save_log_offsets
from jobrelay.telemetry.endings import note_endings
from jobrelay.telemetry.tracer import Tracer

log = logging.getLogger(__name__)

LEASE_SECONDS_MAX = 6
IDLE_SECONDS = 1
OUT_OF_STEP_SECONDS = 0.2
SAVE_OFFSETS_SECONDS = 10
WATCH_SECONDS = 3
# A private topic that has refused a record is tried again after this long. Each failure costs the others a new writer.
REFUSED_SECONDS = 30


class Session(NamedTuple):
    """A writer, and what was true when it fenced its predecessors."""

    writer: TransactionalWriter
    committed: Marker
    holder: str
    topics: Topics


class Publisher:
    def __init__(self, settings: Settings, ledger: Ledger, recover: Callable[[str], Awaitable[object]]) -> None:
        self._settings = settings
        self._kafka = settings.kafka
        self._ledger = ledger
        self._database = ledger.database
        self._lease_seconds = min(settings.timing.lease_seconds, LEASE_SECONDS_MAX)
        self._holder, self._next_holder = new_id("publisher"), new_id("publisher")
        self._leads = False
        self._recover = recover
        self._is_behind = False
        self._upkeep = Alarm()
        self._has_news = True
        self._saved_at = time.monotonic()
        self._alarm = Alarm()
        self._pacer = Pacer(items_per_job=5)
        self._session: Session | None = None
        self._topics: Topics | None = None
        self._refused_until: dict[str, float] = {}
        self._hanging = HangingTransactions(ledger.database, settings)
        load = partial(jobs_with_states, ledger.database)
        self._tracer = Tracer(settings.telemetry, load) if settings.telemetry.otlp_endpoint else None

    async def run(self, stop: asyncio.Event) -> None:
        """The lease only keeps two publishers from fencing each other in turn. Safety rests on the fencing."""
        finished = asyncio.Event()
        async with asyncio.TaskGroup() as group:
            group.create_task(repeat("The publisher's lease", self._keep_lease, Alarm(), finished))
            group.create_task(repeat("The ledger's upkeep", self._keep_up, self._upkeep, stop, endless=True))
            group.create_task(repeat("The watch on the topics", self._watch, Alarm(), stop))
            group.create_task(repeat("The check of completions", self._settle_doubts, Alarm(), stop, endless=True))
            if self._tracer:
                group.create_task(self._tracer.run(finished))
            await repeat("The publisher", self._step, self._alarm, stop)
            finished.set()
        self._session = None
        if self._leads:
            with suppress(Unavailable):
                await outbox.hold_lease(self._database, self._holder, self._next_holder, 0)

    async def _keep_lease(self) -> float:
        holder = await outbox.hold_lease(self._database, self._holder, self._next_holder, self._lease_seconds)
        led, self._leads = self._leads, holder is not None
        if holder == self._next_holder:
            self._holder, self._next_holder = holder, new_id("publisher")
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
        if await self._hanging.clear() or (self._session and self._session.topics != self._topics):
            self._session = None
        session = self._session = self._session or await self._connect()
        if session is None:
            return 5 * IDLE_SECONDS
        await self._pacer.wait()
        try:
            batch = await outbox.next_batch(self._database, session.holder, session.committed, self._routing(session))
        except outbox.OutOfStep:
            self._session = None
            return OUT_OF_STEP_SECONDS
        if batch is None:
            return IDLE_SECONDS
        # Unless the commit plainly succeeds, this producer is never used again:
        # its delayed commit request could land on a later transaction.
        self._session = None
        try:
            await asyncio.to_thread(session.writer.commit, batch.events, batch.marker)
        finally:
            for name, reason in session.writer.refusals.items():
                log.error("The topic %s refuses a completion, so its completions wait: %s", name, reason)
                self._refused_until[name] = time.monotonic() + REFUSED_SECONDS
        self._session = session._replace(committed=batch.marker)
        self._has_news = True
        note_endings(batch.events, self._tracer)
        self._pacer.count(len(batch.events), full=batch.is_full)
        return 0 if batch.is_full else IDLE_SECONDS

    def _routing(self, session: Session) -> Routing:
        refusing = {name for name, until in self._refused_until.items() if until > time.monotonic()}
        return Routing(partial(private_topic, self._settings), session.topics.closed | refusing, self._settings.api_url)

    async def _watch(self) -> float:
        """An idle writer would notice neither a topic that is replaced nor a transaction that hangs."""
        if not self._leads:
            return IDLE_SECONDS
        self._topics = await asyncio.to_thread(describe_topics, self._settings)
        await self._hanging.look()
        return WATCH_SECONDS

    async def _settle_doubts(self) -> float:
        if self._leads and self._topics and await settle_doubts(self._database, self._settings, self._topics.closed):
            self._alarm.ring()
            return 0
        return WATCH_SECONDS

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

    async def _connect(self) -> Session | None:
        """Fence first, then read: after that, no earlier transaction can change what the marker says."""
        holder, ledger_id = self._holder, (await outbox.position(self._database)).sealed.ledger_id
        writer = await asyncio.to_thread(TransactionalWriter, self._ledger.settings, ledger_id)
        topics = self._topics = await asyncio.to_thread(describe_topics, self._settings)
        verdict, marker, position = await check_ledger(self._database, self._settings, topics)
        if verdict != "fits":
            self._is_behind = verdict == "behind"
            self._upkeep.ring()
            return None
        if marker is None:
            # Before any batch is sealed, so that from now on a missing marker always means a lost topic.
            marker = position.sealed
            await asyncio.to_thread(writer.commit, [], marker)
        for name in topics.closed:
            log.error("The topic %s is missing, forbidden or without a leader, so its completions wait.", name)
        return Session(writer, marker, holder, topics)
