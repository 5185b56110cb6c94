"""Indexes the outbox, the topics and the store in a temporary SQLite file, so that an audit's memory stays flat."""

import asyncio
import sqlite3
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from confluent_kafka import Message

from jobrelay.kafka.reader import Bounds, Stage, plan, read_in_stage
from jobrelay.kafka.topics import TRANSITIONS, completion_topics, topic
from jobrelay.ledger import waiting
from jobrelay.ledger.batch import as_json
from jobrelay.ledger.database import Database
from jobrelay.ledger.recovery import outbox_rows
from jobrelay.runtime.threads import in_thread
from jobrelay.settings import Settings
from jobrelay.storage.base import Store

PAGE = 1000


class Published(NamedTuple):
    states: list[str]  # From the transitions topic, in order.
    ends: list[str]  # From the completion topics.
    has_unpublished: bool


def announcing_topics(settings: Settings, closed: Collection[str]) -> list[str]:
    return [topic(settings.kafka, TRANSITIONS), *(it for it in completion_topics(settings) if it not in closed)]


class Evidence:
    """Each `take_` method removes what it returns. Whatever is left at the end is unknown to the ledger."""

    def __init__(self) -> None:
        self._index = sqlite3.connect("")  # A temporary file, which goes when it is closed.
        self._index.executescript(
            """
            PRAGMA journal_mode = OFF;
            CREATE TABLE events (job_id TEXT, kind TEXT, state TEXT);
            CREATE INDEX events_by_job ON events (job_id);
            CREATE TABLE objects (key TEXT PRIMARY KEY) WITHOUT ROWID;
            """
        )

    def close(self) -> None:
        self._index.close()

    async def read_events(
        self, settings: Settings, database: Database, topics: Sequence[str], since: datetime | None, stage: Stage
    ) -> None:
        """Read the outbox before the topics. An event leaves the outbox only after Kafka has it, so none is missed."""
        await self._read_outbox(database)
        async for job_ids in waiting.job_pages(database):
            self._add_unpublished(job_ids)
        await self._read_outbox(database)  # A completion that has stopped waiting is back there.
        spans = await asyncio.to_thread(plan, settings.kafka, topics, Bounds(since=since))
        transitions = topic(settings.kafka, TRANSITIONS)
        async for batch in in_thread(read_in_stage(settings.kafka, spans, stage, "Events")):
            rows = (_row(message, "state" if message.topic() == transitions else "end") for message in batch)
            self._index.executemany("INSERT INTO events VALUES (?, ?, ?)", rows)

    async def _read_outbox(self, database: Database) -> None:
        async for _, events in outbox_rows(database):
            self._add_unpublished([it.job_id for it in events])

    def _add_unpublished(self, job_ids: Sequence[str]) -> None:
        self._index.executemany("INSERT INTO events VALUES (?, 'outbox', '')", zip(job_ids))

    async def list_objects(self, store: Store) -> None:
        async for key in store.keys("assets/"):
            self._index.execute("INSERT OR IGNORE INTO objects VALUES (?)", (key,))

    def take_events(self, job_ids: Sequence[str]) -> dict[str, Published]:
        found: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
        taken = self._index.execute(
            "DELETE FROM events WHERE job_id IN (SELECT value FROM json_each(?)) RETURNING rowid, *", [as_json(job_ids)]
        )
        for _, job_id, kind, state in sorted(taken):
            if state != "erased":
                found[job_id, kind].append(state)
        return {it: Published(found[it, "state"], found[it, "end"], bool(found[it, "outbox"])) for it in job_ids}

    def take_objects(self, keys: Sequence[str]) -> set[str]:
        taking = "DELETE FROM objects WHERE key IN (SELECT value FROM json_each(?)) RETURNING key"
        return {key for (key,) in self._index.execute(taking, [as_json(keys)])}

    def job_ids_left(self) -> Iterator[list[str]]:
        return self._pages("SELECT DISTINCT job_id FROM events WHERE kind <> 'outbox'")

    def keys_left(self) -> Iterator[list[str]]:
        return self._pages("SELECT key FROM objects")

    def _pages(self, query: str) -> Iterator[list[str]]:
        cursor = self._index.execute(query)
        while rows := cursor.fetchmany(PAGE):
            yield [value for (value,) in rows]


def _row(message: Message, kind: str) -> tuple[str, str, str]:
    """The `type` header ends in the state, which spares decoding the value."""
    event_type = dict(message.headers() or ()).get("type")
    state = event_type.decode(errors="replace").rpartition(".")[2] if isinstance(event_type, bytes) else "untyped"
    return (message.key() or b"").decode(errors="replace").replace("\0", ""), kind, state
