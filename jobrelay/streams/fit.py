"""Compares the ledger with the log, and opens it, halts it or asks for its recovery."""

import asyncio
import logging
from typing import Literal, NamedTuple

from jobrelay.kafka.reader import committed_and_first, plan
from jobrelay.kafka.topics import EVENTS, PROCESSOR_GROUP, TRANSITIONS, topic
from jobrelay.kafka.transactions import read_marker
from jobrelay.ledger import fit, outbox
from jobrelay.ledger.database import Database
from jobrelay.schemas.marker import Marker, Position, is_ahead, mismatch
from jobrelay.settings import KafkaSettings

log = logging.getLogger(__name__)

ADVICE = "Nothing is sent or published. Was Kafka replaced, or is this another database? See `jobrelay recover`."


class Check(NamedTuple):
    verdict: Literal["fits", "behind", "halted"]
    marker: Marker | None
    position: Position


async def check_ledger(database: Database, kafka: KafkaSettings) -> Check:
    """A ledger is behind if the log has more of its own batches, or if its server was replaced by a copy."""
    standing, before = await fit.standing(database), await outbox.position(database)
    marker = await asyncio.to_thread(read_marker, kafka)
    after = await outbox.position(database)
    reason = mismatch(marker, before, after)
    if standing.is_recovering:
        return Check("behind" if standing.is_recovering_by_itself else "halted", marker, after)
    if is_ahead(marker, after) or (standing.was_replaced and reason is None):
        return Check("behind", marker, after)
    if reason:
        reason = f"{reason}. {ADVICE}"
        log.error("Halted: %s", reason)
    await outbox.set_halted(database, reason)
    # Where it is Kafka that has lost something, the jobs in flight go on, so that their files are saved.
    if not standing.was_replaced and not standing.is_checked:
        await fit.mark_checked(database, standing.server)
    return Check("halted" if reason else "fits", marker, after)


async def save_log_offsets(database: Database, kafka: KafkaSettings) -> None:
    """They are read first and stored after, so a copy of the ledger that has them has all that is before them."""

    def read() -> fit.Offsets:
        transitions, events, group = (topic(kafka, it) for it in (TRANSITIONS, EVENTS, PROCESSOR_GROUP))
        spans = plan(kafka, [transitions, events])
        applied = (span.partition for span in spans if span.topic == events)
        return {
            TRANSITIONS: {span.partition: span.end for span in spans if span.topic == transitions},
            EVENTS: {partition: committed_and_first(kafka, group, events, partition)[0] for partition in applied},
        }

    await fit.save_log_offsets(database, await asyncio.to_thread(read))
