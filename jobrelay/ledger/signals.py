"""Wake-ups between loops, in this process and in others. They only save time: every loop also polls.

Between processes they travel by NOTIFY. A pooler does not deliver that, so behind one they are counted in a table.
"""

import asyncio
import logging
import math
import time
from collections import defaultdict
from contextlib import suppress
from typing import NoReturn

from jobrelay.ledger.database import Database, translated_errors
from jobrelay.ledger.pipeline import PipelineConnection
from jobrelay.runtime.loops import IDLE_SECONDS, Alarm, despite_outages, repeat
from jobrelay.schemas.errors import Unavailable
from jobrelay.schemas.names import new_id

log = logging.getLogger(__name__)

OUTBOX = "outbox"
JOB_MOVED = "moved"
GARBAGE = "garbage"
GROUPS = "groups"
GROUP_CALLBACKS = "group-callbacks"
PARKED = "parked"

# Topics that are due this soon share a NOTIFY.
SOON_SECONDS = 0.02
# A completion may be waiting behind this gap, for a publisher in another process.
NOTIFY_GAP_SECONDS = 0.002
TOPICS_PER_NOTIFY = 100
WANT_SECONDS = 5
TABLE_POLL_SECONDS = 0.05
_WANT = "want:"
# A process that reads the table asks for this topic, so that processes with a direct connection write the table too.
_TABLE = "table"


def task_topic(kind: str, provider: str) -> str:
    return f"{kind}:{provider}"


class Signals:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._alarms: defaultdict[str, set[Alarm]] = defaultdict(set)
        self._sender = new_id("process")
        self._unsent: dict[str, float] = {}  # This holds the time at which each topic is due.
        self._has_unsent = Alarm()
        self._asked_at: dict[str, float] = {}
        self._wanted_until: dict[str, float] = {}
        self._reads_table = False
        self._counts_seen: dict[str, int] = {}

    def subscribe(self, topic: str, alarm: Alarm) -> None:
        # Each reload of the settings replaces loops.
        self._alarms[topic] = {alarm, *(it for it in self._alarms[topic] if not it.is_abandoned)}

    def unsubscribe(self, topic: str, alarm: Alarm) -> None:
        self._alarms[topic].discard(alarm)

    def want(self, topic: str) -> None:
        """Ask other processes to pass this topic on for a while."""
        if time.monotonic() - self._asked_at.get(topic, -math.inf) > WANT_SECONDS / 2:
            self._asked_at[topic] = time.monotonic()
            self._pass_on(_WANT + topic, 0)

    def emit_if_wanted(self, topic: str, after_seconds: float) -> None:
        self._ring_here(topic, after_seconds)
        if self._is_wanted(topic):
            self._pass_on(topic, after_seconds)

    def _is_wanted(self, topic: str) -> bool:
        return time.monotonic() < self._wanted_until.get(topic, 0)

    def emit(self, topic: str, after_seconds: float = 0, *, to_all: bool = False) -> None:
        """Wake a topic's loops, after the commit. Other processes are told only with `to_all`, or if none runs here."""
        self._ring_here(topic, after_seconds)
        if to_all or not self._alarms[topic]:
            self._pass_on(topic, after_seconds)

    def _ring_here(self, topic: str, after_seconds: float) -> None:
        for alarm in self._alarms.get(topic, ()):
            alarm.ring(after_seconds)

    def _pass_on(self, topic: str, after_seconds: float) -> None:
        self._unsent[topic] = min(time.monotonic() + after_seconds, self._unsent.get(topic, math.inf))
        self._has_unsent.ring(after_seconds)

    async def run(self, stop: asyncio.Event) -> None:
        async with asyncio.TaskGroup() as group:
            listening = group.create_task(despite_outages("The listener", self._listen))
            await repeat("The signaler", self._notify, self._has_unsent, stop)
            listening.cancel()

    async def _notify(self) -> float:
        """NOTIFY takes a global lock until its commit, so it stays out of write transactions."""
        soon = time.monotonic() + SOON_SECONDS
        if topics := [topic for topic, due in self._unsent.items() if due <= soon][:TOPICS_PER_NOTIFY]:
            for topic in topics:
                del self._unsent[topic]
            await self._database.rows("notify", topics=" ".join([self._sender, *topics]))
            if self._reads_table or self._is_wanted(_TABLE):
                await self._post(topics)
            await asyncio.sleep(NOTIFY_GAP_SECONDS)
        return min(self._unsent.values(), default=math.inf) - time.monotonic()

    async def _post(self, topics: list[str]) -> None:
        for topic, count in await self._database.rows("post_signals", topics=topics):
            if count == self._counts_seen.get(topic, 0) + 1:
                self._counts_seen[topic] = count  # It rose only by our own post, so no other process signaled.

    async def _listen(self) -> None:
        connection = await self._database.connect()
        try:
            with translated_errors():
                await connection.set_up()
                self._reads_table = connection.behind_pooler
                if self._reads_table:
                    log.info("PostgreSQL is behind a pooler: reading wake-ups every %g seconds.", TABLE_POLL_SECONDS)
                    await self._read_table(connection)
                await connection.execute("LISTEN jobrelay")
                self._ring(list(self._alarms))  # Signals may have been sent while nobody listened.
                while await (await connection.execute("SHOW transaction_read_only")).fetchall() == [("off",)]:
                    async for notice in connection.notifies(timeout=IDLE_SECONDS):
                        sender, _, topics = notice.payload.partition(" ")
                        if sender != self._sender:
                            self._ring(topics.split())
                raise Unavailable("PostgreSQL is unavailable", "the server is no longer the primary")
        finally:
            with suppress(Exception):
                await connection.close()

    async def _read_table(self, connection: PipelineConnection) -> NoReturn:
        self._ring(list(self._alarms))
        while True:
            self.want(_TABLE)
            (rows,) = await connection.exchange([("read_signals", {})])
            self._ring([topic for topic, count in rows if self._counts_seen.get(topic) != count])
            self._counts_seen = dict(rows)
            await asyncio.sleep(TABLE_POLL_SECONDS)

    def _ring(self, topics: list[str]) -> None:
        for topic in topics:
            if topic.startswith(_WANT):
                wanted = topic.removeprefix(_WANT)
                self._wanted_until[wanted] = time.monotonic() + WANT_SECONDS
                # Signal once now, in case something happened while the request was on its way.
                self._pass_on(wanted, 0)
            self._ring_here(topic, 0)
