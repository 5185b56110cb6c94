"""Brings a ledger that was restored from a backup back in step with the topics."""

import asyncio
from collections.abc import AsyncIterator
from datetime import datetime, timedelta

import msgspec
from msgspec import Struct

from jobrelay.kafka.reader import Bounds, Stage, oldest_time, plan, read_in_stage
from jobrelay.kafka.topics import EVENTS, TRANSITIONS, topic
from jobrelay.kafka.transactions import TransactionalWriter, read_marker
from jobrelay.ledger import outbox, recovery
from jobrelay.ledger.ledger import Ledger
from jobrelay.operations.replay import Replayer, in_thread
from jobrelay.schemas.events import Outgoing, Transition
from jobrelay.schemas.marker import Marker
from jobrelay.schemas.states import RANK

CLOCK_MARGIN = timedelta(minutes=10)
IMPORT_BATCH = 1000

_decode = msgspec.json.Decoder(Transition).decode


class Recovery(Struct, kw_only=True):
    topics_reach_back_to: datetime | None
    jobs_imported: int
    events_already_published: int
    creates_made_uncertain: int
    events_replayed: int


async def recover(ledger: Ledger, replayer: Replayer, stage: Stage) -> Recovery:
    """Every step is safe to repeat, and the ledger stays halted until the last."""
    database, settings, kafka = ledger.database, ledger.settings, ledger.settings.kafka
    await recovery.begin(database)
    own_id = (await outbox.position(database)).sealed.ledger_id
    await asyncio.to_thread(TransactionalWriter, settings, own_id)  # Fences, so that the topics stand still.
    marker = await asyncio.to_thread(read_marker, kafka) or Marker(own_id, 0, "")

    imported: set[str] = set()
    async for transitions in _transitions(ledger, stage, "Importing jobs"):
        imported |= await recovery.import_transitions(ledger, transitions)
    dropped = await _drop_published(ledger, stage)
    doubted = await recovery.doubt_unsent(ledger)

    # In place of moving the processor's offsets, which would need every process stopped.
    if since := await recovery.oldest_open_job(database):
        spans = await asyncio.to_thread(plan, kafka, [topic(kafka, EVENTS)], Bounds(since=since - CLOCK_MARGIN))
        async for batch in in_thread(read_in_stage(kafka, spans, stage, "Replaying events")):
            await replayer.replay([message.value() or b"" for message in batch], "apply")
    await recovery.finish(database, marker)
    return Recovery(
        topics_reach_back_to=await asyncio.to_thread(oldest_time, kafka, topic(kafka, TRANSITIONS)),
        jobs_imported=len(imported),
        events_already_published=dropped,
        creates_made_uncertain=doubted,
        events_replayed=replayer.counts["chosen"],
    )


async def _transitions(ledger: Ledger, stage: Stage, name: str) -> AsyncIterator[list[Transition]]:
    kafka = ledger.settings.kafka
    spans = await asyncio.to_thread(plan, kafka, [topic(kafka, TRANSITIONS)])
    async for batch in in_thread(read_in_stage(kafka, spans, stage, name)):
        for start in range(0, len(batch), IMPORT_BATCH):
            yield [_decode(message.value() or b"") for message in batch[start : start + IMPORT_BATCH]]


async def _drop_published(ledger: Ledger, stage: Stage) -> int:
    """The outbox may hold events that went out after the backup was taken, or a second version of them."""
    published_rank = {event.job_id: -1 async for _, events in recovery.outbox_rows(ledger.database) for event in events}
    if not published_rank:
        return 0
    async for transitions in _transitions(ledger, stage, "Checking the outbox"):
        for transition in transitions:
            if transition.job_id in published_rank:
                published_rank[transition.job_id] = RANK[transition.state]
    ranks: dict[str, int] = {str(state): rank for state, rank in RANK.items()}

    def is_stale(event: Outgoing) -> bool:
        state = event.type.rpartition(".")[2]
        return state in ranks and ranks[state] <= published_rank.get(event.job_id, -1)

    return await recovery.drop_from_outbox(ledger.database, is_stale)
