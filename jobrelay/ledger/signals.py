"""Wake-ups between loops, in this process and in others. They only save time: every loop also polls."""

import asyncio
from collections import defaultdict
from contextlib import suppress

from jobrelay.ledger.database import Database, translated_errors
from jobrelay.runtime.loops import IDLE_SECONDS, Alarm, despite_outages, repeat
from jobrelay.schemas.names import new_id

OUTBOX = "outbox"
JOB_MOVED = "moved"
GARBAGE = "garbage"

NOTIFY_GAP_SECONDS = 0.02


def task_topic(kind: str, provider: str) -> str:
    return f"{kind}:{provider}"


class Signals:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._alarms: defaultdict[str, set[Alarm]] = defaultdict(set)
        self._sender = new_id("process")
        self._unsent: set[str] = set()
        self._has_unsent = Alarm()

    def subscribe(self, topic: str, alarm: Alarm) -> None:
        self._alarms[topic].add(alarm)

    def unsubscribe(self, topic: str, alarm: Alarm) -> None:
        self._alarms[topic].discard(alarm)

    def emit(self, topic: str, after_seconds: float = 0, *, to_all: bool = False) -> None:
        """Call after the commit. Other processes hear of it only if no loop here will do the work."""
        for alarm in self._alarms[topic]:
            alarm.ring(after_seconds)
        if to_all or not self._alarms[topic]:
            self._unsent.add(topic)
            self._has_unsent.ring()

    async def run(self, stop: asyncio.Event) -> None:
        async with asyncio.TaskGroup() as group:
            listening = group.create_task(despite_outages("The listener", self._listen))
            await repeat("The notifier", self._notify, self._has_unsent, stop)
            listening.cancel()

    async def _notify(self) -> float:
        """NOTIFY takes a global lock until its commit, so it stays out of write transactions."""
        if self._unsent:
            topics = [self._unsent.pop() for _ in range(min(len(self._unsent), 100))]
            await self._database.rows("notify", topics=" ".join([self._sender, *topics]))
            await asyncio.sleep(NOTIFY_GAP_SECONDS)
        return 0 if self._unsent else IDLE_SECONDS

    async def _listen(self) -> None:
        connection = await self._database.connect()
        try:
            with translated_errors():
                await connection.execute("LISTEN jobrelay")
                self._ring(list(self._alarms))  # For whatever was sent while nobody listened.
                async for notice in connection.notifies():
                    sender, _, topics = notice.payload.partition(" ")
                    if sender != self._sender:
                        self._ring(topics.split())
        finally:
            with suppress(Exception):
                await connection.close()

    def _ring(self, topics: list[str]) -> None:
        for topic in topics:
            for alarm in self._alarms.get(topic, ()):
                alarm.ring()
