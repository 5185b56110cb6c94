"""Clears what keeps events from subscribers: a transaction that hangs, and completions that are in doubt."""

import asyncio
import logging
from collections.abc import Collection
from datetime import UTC, datetime, timedelta

import msgspec
from msgspec.structs import replace

from jobrelay.kafka.hanging import abort_command, commit_hanging, find_hanging
from jobrelay.kafka.reader import Bounds, Span, plan, read_spans
from jobrelay.kafka.topics import COMPLETIONS, MARKERS, TRANSITIONS, completion_topics, topic
from jobrelay.ledger import fit, outbox, waiting
from jobrelay.ledger.database import Database
from jobrelay.ledger.recovery import outbox_rows
from jobrelay.schemas.marker import Marker
from jobrelay.schemas.stats import HangingTransaction
from jobrelay.settings import Settings

log = logging.getLogger(__name__)

DOUBTS_MAX = 100_000
HELD_RECORDS_MAX = 100_000
CLOCK_MARGIN = timedelta(minutes=1)


async def settle_doubts(database: Database, settings: Settings, closed: Collection[str]) -> bool:
    """Drop the completions in doubt that Kafka has or will get, and let the rest be sent. False if there were none."""
    doubted = await waiting.in_doubt(database, closed, DOUBTS_MAX)
    if not doubted:
        return False
    missing = {it.job_id for it in doubted}
    # The outbox is read first. An event leaves it only after Kafka has it, or to wait beyond doubt.
    async for _, events in outbox_rows(database):
        missing -= {it.job_id for it in events if it.stream == "completions"}
    names = [name for name in completion_topics(settings) if name not in closed]
    spans = await asyncio.to_thread(plan, settings.kafka, names, Bounds(since=doubted[-1].finished_at - CLOCK_MARGIN))
    batches = read_spans(settings.kafka, spans)
    while missing and (batch := await asyncio.to_thread(next, batches, None)):
        missing -= {(it.key() or b"").decode(errors="replace") for it in batch}
    await waiting.settle(database, doubted, missing)
    return True


class HangingTransactions:
    """Commits a hanging transaction that is known to have been committed elsewhere. Each is tried once."""

    def __init__(self, database: Database, settings: Settings) -> None:
        self._database = database
        self._settings = settings
        self._found: list[HangingTransaction] = []
        self._tried: set[tuple[str, int, int]] = set()

    async def look(self) -> None:
        self._found = await asyncio.to_thread(find_hanging, self._settings)
        for it in self._found:
            if _place(it) in self._tried:
                command = abort_command(self._settings.kafka, it)
                log.error("A transaction hangs, and blocks the readers of %s. To end it: %s", it.topic, command)

    async def clear(self) -> bool:
        """Call it between batches. True means that the publisher's writer has been fenced."""
        found, self._found = self._found, []
        untried = [it for it in found if _place(it) not in self._tried]
        # A ledger that is behind does not know which batch is in flight.
        if not untried or not await fit.is_current(self._database):
            return False
        position = await outbox.position(self._database)
        last = position.retired
        unsure = {it.value for it in await outbox.sealed_events(self._database, last.batch + 1)}
        is_visible: bool = len(unsure) > 0 and await asyncio.to_thread(self._is_any_visible, unsure, found)
        if is_visible:
            last, unsure = position.sealed, set()
        if committed := [it for it in untried if await self._was_committed(it, last, unsure)]:
            await commit_hanging(self._settings.kafka, last.ledger_id, committed)
            places = ", ".join(f"{it.topic} partition {it.partition}" for it in committed)
            log.warning("A transaction hangs on %s. Wrote our commit marker there, which ends it if ours.", places)
        self._tried.update(map(_place, untried))
        return bool(committed)

    def _is_any_visible(self, values: set[bytes], hanging: list[HangingTransaction]) -> bool:
        """One event of a batch that readers can see proves that its whole transaction was committed."""
        kafka, stops = self._settings.kafka, {(it.topic, it.partition): it.offset for it in hanging}
        since = datetime.now(UTC) - timedelta(seconds=max(it.seconds for it in hanging)) - CLOCK_MARGIN
        spans = plan(kafka, [topic(kafka, TRANSITIONS), topic(kafka, COMPLETIONS)], Bounds(since=since))
        spans = [replace(it, end=stops.get((it.topic, it.partition), it.end)) for it in spans]
        return any(it.value() in values for batch in read_spans(kafka, spans) for it in batch)

    async def _was_committed(self, hanging: HangingTransaction, last: Marker, unsure: set[bytes]) -> bool:
        """A record that is still to be published may be from an aborted attempt, and would then appear twice."""
        kafka = self._settings.kafka
        if hanging.end - hanging.offset > HELD_RECORDS_MAX:
            return False  # Our own next marker would have ended it long ago, so it is someone else's.
        spans = [Span(hanging.topic, hanging.partition, hanging.offset, hanging.end)]
        held = await asyncio.to_thread(lambda: [it for run in read_spans(kafka, spans, committed=False) for it in run])
        if hanging.topic == topic(kafka, MARKERS):
            return all(msgspec.json.decode(it.value() or b"", type=Marker).batch <= last.batch for it in held)
        if hanging.topic in completion_topics(self._settings):
            keys = {it.key() for it in held}
            async for job_ids in waiting.job_pages(self._database):
                if not keys.isdisjoint(map(str.encode, job_ids)):
                    return False
        return not any(it.value() in unsure for it in held)


def _place(hanging: HangingTransaction) -> tuple[str, int, int]:
    return hanging.topic, hanging.partition, hanging.offset
