"""Brings the ledger and the log back in step, whichever has lost something, under running processes.

Until the last step, only the recovery's own transactions can change a job, so nothing is paid for or ended a second
time. Every step is safe to repeat. A second recovery, or another failover, stops this one at its next write.
"""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from jobrelay.adapters.base import Adapter
from jobrelay.kafka.identity import describe_topics
from jobrelay.kafka.reader import Span, Stage, oldest_time, plan, read_in_stage, start_group
from jobrelay.kafka.topics import (
    EVENTS,
    GROUP_TRANSITIONS,
    TRANSITIONS,
    private_topic,
    private_topics,
    processor_group,
    topic,
)
from jobrelay.kafka.transactions import TransactionalWriter, read_marker
from jobrelay.ledger import fit, forwards, groups, outbox, recovery
from jobrelay.ledger.ledger import Ledger
from jobrelay.ledger.reduction import reduced_among
from jobrelay.operations.replay import Replayer, Selection
from jobrelay.runtime.threads import in_thread
from jobrelay.schemas.events import Outgoing, Transition
from jobrelay.schemas.groups import GroupTransition
from jobrelay.schemas.marker import Marker, is_ahead, lacks_batches, mismatch
from jobrelay.schemas.states import RANK
from jobrelay.storage.base import Store
from jobrelay.streams.processor import NotAnEvent, decode_event
from jobrelay.streams.revocations import restore_revocations

log = logging.getLogger(__name__)

BATCH = 1000

_decode = msgspec.json.Decoder(Transition).decode
_decode_group = msgspec.json.Decoder(GroupTransition).decode
# By the last word of an event's type, for a job or a group.
_RANKS = {str(state): rank for state, rank in RANK.items()} | {"closed": 0, "ended": 1}


class Recovery(Struct, kw_only=True):
    topics_reach_back_to: datetime | None
    topics_lost: list[str]
    records_read: int
    jobs_imported: int
    events_already_published: int
    creates_made_uncertain: int
    events_replayed: int


async def recover(
    ledger: Ledger,
    store: Store,
    adapters: Mapping[str, Adapter],
    by: str,
    stage: Stage | None = None,
    *,
    force: bool = False,
) -> Recovery:
    """`by` names this run in the ledger. One that a publisher began is taken up by the next publisher."""
    database, settings, kafka = ledger.database, ledger.settings, ledger.settings.kafka
    topics = await asyncio.to_thread(describe_topics, settings)
    ledger = await recovery.begin(ledger, by)
    position = await outbox.position(database)
    own_id = position.sealed.ledger_id
    await asyncio.to_thread(TransactionalWriter, settings, own_id)  # This fences, so that the topics stand still.
    marker = await asyncio.to_thread(read_marker, kafka)
    # Only where the log goes on from this very ledger do its offsets and its batches' numbers mean anything there.
    goes_on = marker is not None and (is_ahead(marker, position) or not mismatch(marker, position, position))
    standing, known_ids = await fit.standing(database), await fit.topic_ids(database)
    lost = topics.replaced(known_ids)
    if not lost and lacks_batches(marker, position):
        lost = sorted(topics.ids)  # Kafka was restored from a copy, or replaced before its ids were recorded.
    offsets = {it: at for it, at in standing.log_offsets.items() if goes_on and topic(kafka, it) not in lost}
    is_own_log = marker is None or marker.ledger_id == own_id
    # If Kafka alone has lost something, the ledger still knows which creates were sent.
    is_whole = bool(lost) and is_own_log and not (force or standing.was_replaced or is_ahead(marker, position))
    records_read, read, private_topic_of = 0, dict[str, list[Span]](), partial(private_topic, settings)

    async def gap(stream: str, name: str) -> AsyncIterator[list[bytes]]:
        nonlocal records_read
        spans = read[stream] = await asyncio.to_thread(plan, kafka, [topic(kafka, stream)])
        spans = [replace(it, start=max(it.start, offsets.get(stream, {}).get(it.partition, 0))) for it in spans]
        async for batch in in_thread(read_in_stage(kafka, spans, stage or (lambda *_: lambda _: None), name)):
            records_read += len(batch)
            for start in range(0, len(batch), BATCH):
                yield [message.value() or b"" for message in batch[start : start + BATCH]]

    await recovery.doubt_completions(ledger, private_topic_of, private_topics(settings))
    dropped = await recovery.drop_batches(ledger, marker.batch) if marker and goes_on else 0
    published = {event.job_id: -1 async for _, events in recovery.outbox_rows(database) for event in events}
    imported: set[str] = set()
    async for records in gap(TRANSITIONS, "Importing jobs"):
        transitions = list(map(_decode, records))
        reduced = await reduced_among(database, {it.job_id for it in transitions})
        wanted = [it for it in transitions if it.job_id not in reduced]
        imported |= await recovery.import_transitions(ledger, wanted, private_topic_of)
        published |= {it.job_id: RANK[it.state] for it in transitions if it.job_id in published}
    async for records in gap(GROUP_TRANSITIONS, "Importing groups"):
        of_groups = list(map(_decode_group, records))
        await groups.import_transitions(ledger, of_groups)
        published |= {it.key: _RANKS["ended" if it.ended_at else "closed"] for it in of_groups if it.key in published}
    dropped += await recovery.drop_from_outbox(ledger, lambda event: _is_published(event, published))
    doubted = 0 if is_whole else await recovery.doubt_unsent(ledger)

    # The processor has committed these events, and moving its offsets back would need every process stopped.
    replayer = Replayer(ledger, store, adapters, Selection())
    async for records in gap(EVENTS, "Replaying events"):
        await replayer.replay(records, "apply")
        await _forward_again(ledger, records)
    await restore_revocations(database, kafka)
    # Running processors go on committing offsets of the log that is gone. A group with a new name has none of them.
    generation = secrets.token_hex(4) if lost or not goes_on else None
    if generation:
        await asyncio.to_thread(start_group, kafka, processor_group(kafka, generation), read[EVENTS])
    await recovery.finish(ledger, marker or Marker(own_id, 0, ""), topics.ids, lost, generation)
    log.warning("Recovered the ledger. Jobs imported: %d. Creates now uncertain: %d.", len(imported), doubted)
    return Recovery(
        topics_reach_back_to=await asyncio.to_thread(oldest_time, kafka, topic(kafka, TRANSITIONS)),
        topics_lost=lost,
        records_read=records_read,
        jobs_imported=len(imported),
        events_already_published=dropped,
        creates_made_uncertain=doubted,
        events_replayed=replayer.counts["chosen"],
    )


async def _forward_again(ledger: Ledger, records: list[bytes]) -> None:
    """The ledger may have forgotten webhooks that still waited for `forward_url`."""
    events = []
    for record in records:
        if b'"forward":' in record:
            with suppress(NotAnEvent):
                events.append(decode_event(record))
    given_up_at = datetime.now(UTC) - forwards.GIVE_UP_AFTER
    await forwards.add(ledger, (event for event in events if event.received_at > given_up_at))


def _is_published(event: Outgoing, published_ranks: Mapping[str, int]) -> bool:
    """The outbox may hold events that went out after this copy of the ledger was taken."""
    rank = _RANKS.get(event.type.rpartition(".")[2])
    return rank is not None and rank <= published_ranks.get(event.job_id, -1)
