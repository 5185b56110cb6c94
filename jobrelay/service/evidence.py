"""What Kafka holds about one job: each webhook and poll with its effect, and the completion event."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Literal

from msgspec import Struct

from jobrelay.kafka.keyed import Found, find_by_key
from jobrelay.kafka.topics import EVENTS, completion_topic, topic
from jobrelay.schemas.observation import FORGOTTEN, Observation, ProviderEvent
from jobrelay.schemas.records import JobRecord, JobRow
from jobrelay.schemas.states import RANK, Source, State, is_end
from jobrelay.schemas.views import JobEvent
from jobrelay.settings import Settings
from jobrelay.streams.processor import NotAnEvent, decode_event

# Searches start this much earlier, because a record's time is by its sender's clock and precedes the ledger's.
MARGIN = timedelta(seconds=10)
# Providers repeat a webhook for a while after the end.
AFTERMATH = timedelta(hours=1)
READS_AT_ONCE = 2

Effect = Literal["won", "moved", "duplicate", "unchanged", "late", "partial", "conflict", "old_attempt", "unapplied"]


class JudgedEvent(Struct, frozen=True):
    event: ProviderEvent
    seen: Observation
    effect: Effect


class Announcement(Struct, frozen=True):
    topic: str
    partition: int | None
    offset: int | None
    at: datetime
    value: bytes


class Evidence(Struct, frozen=True):
    heard: list[JudgedEvent]
    is_whole: bool
    announcement: Announcement | None


class EventReader:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # Each read takes a thread and a connection to the broker.
        self._turns = asyncio.Semaphore(READS_AT_ONCE)

    async def evidence(self, job: JobRecord, timeline: list[JobEvent]) -> Evidence:
        if job.row.erased_at:
            return Evidence([], True, None)  # Kafka's copies outlast an erasure, so they must not be shown.
        async with self._turns:
            reads, announcement = await asyncio.gather(
                asyncio.to_thread(self._provider_events, job), asyncio.to_thread(self._announcement, job.row)
            )
        heard = list(judged(job.row, timeline, _decoded(reads)))
        return Evidence(heard, all(found.is_whole for found in reads), announcement)

    def _provider_events(self, job: JobRecord) -> list[Found]:
        kafka, row = self._settings.kafka, job.row
        # An adopted job's webhooks came before the job did.
        first = row.created_at - (AFTERMATH if row.key_kind == "adopted" else MARGIN)
        starts = [first, (row.latch.at if row.latch else row.finished_at or datetime.now(UTC)) - MARGIN]
        until = row.finished_at and row.finished_at + AFTERMATH
        return [
            find_by_key(kafka, topic(kafka, EVENTS), f"{create.provider}:{create.resource_id}", starts, until)
            for create in job.operations
            if create.kind == "create" and create.resource_id
        ]

    def _announcement(self, row: JobRow) -> Announcement | None:
        if row.finished_at is None or row.shadow_of:
            return None
        name = completion_topic(self._settings, row.tenant, row.route)
        for it in find_by_key(self._settings.kafka, name, row.job_id, [row.finished_at - MARGIN], None).messages:
            at = datetime.fromtimestamp(it.timestamp()[1] / 1000, UTC)
            return Announcement(name, it.partition(), it.offset(), at, it.value() or b"")
        return None


def _decoded(reads: list[Found]) -> Iterator[ProviderEvent]:
    for found in reads:
        for message in found.messages:
            with suppress(NotAnEvent):  # It is among the dead letters.
                yield decode_event(message.value() or b"")


def judged(row: JobRow, timeline: list[JobEvent], events: Iterable[ProviderEvent]) -> Iterator[JudgedEvent]:
    """Work out what each event did to the job.

    The timeline names the source of each change of state. Events are applied in the log's order, so the first event
    from that source with that state caused the change.
    """
    moves = {(entry.state, entry.source) for entry in timeline if entry.state and not is_end(entry.state)}
    if row.latch:
        moves.add((row.latch.state, row.latch.source))
    reached = 0
    for event in events:
        if seen := event.observation:
            effect = _effect(row, event, seen, moves, reached)
            if effect in ("won", "moved") and seen.state:
                moves.remove((seen.state, event.source))
                reached = RANK[seen.state]
            yield JudgedEvent(event, seen, effect)


def _effect(
    row: JobRow, event: ProviderEvent, seen: Observation, moves: set[tuple[State, Source]], reached: int
) -> Effect:
    if seen.provider_job_id != row.provider_job_id:
        return "old_attempt"
    if seen.partial and event.source == "webhook":
        return "partial"
    if seen.state is None:
        return "unchanged"
    if (seen.state, event.source) in moves:
        return "won" if is_end(seen.state) else "moved"
    if is_end(seen.state):
        if row.latch:
            return "duplicate" if seen.state == row.latch.state or seen.status == FORGOTTEN else "conflict"
        return "late" if row.finished_at else "unapplied"
    if RANK[seen.state] < reached or (row.finished_at and event.received_at > row.finished_at):
        return "late"
    if RANK[seen.state] > RANK[row.state]:
        return "unapplied"
    return "duplicate" if event.source == "webhook" else "unchanged"
