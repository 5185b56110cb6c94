"""Turns a batch of `provider-events` records into ledger changes.

Every record is applied to its job, parked until its job is known, or kept as a dead letter, unless it is about no job
at all. Offsets are committed only afterwards, so a crash or a rebalance repeats a batch, and a repeated event moves no
job twice.

The processor also checks that offsets follow one another. If the consumer jumps over unread records, it starts again
from the last commit. If retention has deleted them, the gap is recorded and every open job is polled.
"""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress

import msgspec

from jobrelay.kafka.reader import committed_and_first, plan
from jobrelay.kafka.topics import EVENTS, processor_group, topic
from jobrelay.ledger import dead_letters, fit, forwards, live, recovery
from jobrelay.ledger.dead_letters import NewLetter
from jobrelay.ledger.events import Seen, apply_events
from jobrelay.ledger.ledger import Ledger
from jobrelay.lifecycle.facts import PollRequested
from jobrelay.runtime.loops import pause
from jobrelay.schemas.errors import JobrelayError, Unavailable
from jobrelay.schemas.observation import SCHEMA_VERSION, ProviderEvent
from jobrelay.settings import MIB

log = logging.getLogger(__name__)

GENERATION_SECONDS = 2
# This much of a backlog is applied together, since a job is written once for all its events in there.
WINDOW_BYTES = 16 * MIB

LogRecord = tuple[int, int, bytes]  # Partition, offset and value.

_decode = msgspec.json.Decoder(ProviderEvent).decode


class NotAnEvent(JobrelayError):
    pass


class RecordsSkipped(JobrelayError):
    """The consumer passed over records that nobody has applied."""


def decode_event(record: bytes) -> ProviderEvent:
    try:
        event = _decode(record)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise NotAnEvent(f"It is not a provider event: {error}.") from None
    if event.schema_version > SCHEMA_VERSION:
        raise NotAnEvent(f"Its schema version, {event.schema_version}, is from a newer release.")
    return event


class Processor:
    def __init__(self, ledger: Ledger, generation: str | None = None) -> None:
        self.group = processor_group(ledger.settings.kafka, generation)
        self._generation = generation
        self._ledger = ledger
        self._next_offsets: dict[int, int] = {}

    async def process(self, records: Sequence[LogRecord]) -> None:
        """Write a batch to the ledger. Its offsets may be committed once this returns, and it is safe to repeat."""
        await self._notice_jumps(records)
        readable: list[tuple[bytes, Seen]] = []
        letters: list[NewLetter] = []
        to_forward: list[ProviderEvent] = []
        for _, _, record in records:
            try:
                event = decode_event(record)
            except NotAnEvent as error:
                letters.append(NewLetter(record, str(error), None))
                continue
            if event.forward:
                to_forward.append(event)
            if event.observation:
                readable.append((record, (event, event.observation)))
            elif not event.foreign:
                letters.append(NewLetter(record, event.problem or "It has no observation.", event.job_id))
        await forwards.add(self._ledger, to_forward)
        outcomes = await apply_events(self._ledger, [seen for _, seen in readable])
        for (record, (event, _)), outcome in zip(readable, outcomes, strict=True):
            if isinstance(outcome, Exception):
                letters.append(NewLetter(record, str(outcome), event.job_id))
        await self._keep_live([seen for _, seen in readable])
        if letters:
            await dead_letters.add(self._ledger.database, letters)
            log.warning("Events kept as dead letters: %d. See `jobrelay dead-letters list`.", len(letters))
            # A webhook that cannot be read still says that something has happened to its job.
            job_ids = {letter.job_id for letter in letters if letter.job_id}
            await asyncio.gather(*(self._ledger.apply(PollRequested(it)) for it in job_ids), return_exceptions=True)

    async def _keep_live(self, events: list[Seen]) -> None:
        """Save the latest output and logs for providers without a status call, which show them only in webhooks."""
        latest = {
            event.job_id: (seen.output_chars, event.payload)
            for event, seen in events
            if (seen.output_chars or seen.log_chars) and not self._ledger.policy_of(event.provider).can_read
        }
        for job_id, (output_chars, payload) in latest.items():
            if job_id and bytes(payload) != b"null":
                await live.keep(self._ledger.database, job_id, output_chars, bytes(payload))

    async def until_outdated(self, stop: asyncio.Event) -> None:
        """Return at `stop`, or once a recovery has begun another generation, in which our offsets mean nothing."""
        while not stop.is_set():
            with suppress(Unavailable):
                if await fit.generation(self._ledger.database) != self._generation:
                    return
            await pause(stop, GENERATION_SECONDS)

    async def check_for_gaps(self) -> None:
        """Look for expired records at startup. If all of a partition has expired, no record arrives to show a jump."""
        kafka = self._ledger.settings.kafka
        for span in await asyncio.to_thread(plan, kafka, [topic(kafka, EVENTS)]):
            if span.start > 0:
                await self._check_for_gap(span.partition)

    async def _notice_jumps(self, records: Sequence[LogRecord]) -> None:
        """Raise `RecordsSkipped` if the consumer jumped over records that are still unread.

        This topic has no transactions, so its offsets are consecutive. A jump is valid only over records that another
        member of the group has committed, or that have expired.
        """
        next_offsets = dict(self._next_offsets)
        for partition, offset, _ in records:
            if offset > next_offsets.get(partition, 0) and offset > (unread := await self._check_for_gap(partition)):
                raise RecordsSkipped(f"it passed from offset {unread} to {offset} of partition {partition}")
            next_offsets[partition] = offset + 1
        self._next_offsets = next_offsets

    async def _check_for_gap(self, partition: int) -> int:
        """Returns the first offset that is neither applied nor expired."""
        kafka = self._ledger.settings.kafka
        name = topic(kafka, EVENTS)
        committed, first = await asyncio.to_thread(committed_and_first, kafka, self.group, name, partition)
        lost = range(committed, first)
        if lost and await recovery.record_gap(self._ledger, partition, lost):
            gap = f"offsets {lost[0]} to {lost[-1]} of {name}, partition {partition}"
            log.error("Gap in the log: %s expired unread. Polling every open job again.", gap)
        return max(committed, first)
