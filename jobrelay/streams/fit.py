"""Compares the ledger with the log, and opens it, halts it or asks for its recovery."""

import asyncio
import logging
from typing import Literal, NamedTuple

from jobrelay.kafka.identity import Topics
from jobrelay.kafka.reader import committed_and_first, plan
from jobrelay.kafka.topics import EVENTS, GROUP_TRANSITIONS, TRANSITIONS, private_topics, processor_group, topic
from jobrelay.kafka.transactions import read_marker
from jobrelay.ledger import fit, outbox
from jobrelay.ledger.database import Database
from jobrelay.schemas.marker import Marker, Position, is_ahead, mismatch
from jobrelay.settings import KafkaSettings, Settings

log = logging.getLogger(__name__)

ADVICE = "Nothing is sent or published. Was Kafka replaced, or is this another database? See `jobrelay recover`."


class Check(NamedTuple):
    verdict: Literal["fits", "behind", "halted"]
    marker: Marker | None
    position: Position


async def why_replaced(database: Database, settings: Settings, topics: Topics) -> str | None:
    """Name the topics that are not the ones which the ledger knows. A private topic concerns only its owner."""
    names = [it for it in topics.replaced(await fit.topic_ids(database)) if it not in private_topics(settings)]
    return f"these topics were deleted and made again: {', '.join(names)}" if names else None


async def check_ledger(database: Database, settings: Settings, topics: Topics) -> Check:
    """A ledger is behind if the log has more of its own batches, or if its server was replaced by a copy."""
    standing, before = await fit.standing(database), await outbox.position(database)
    marker = await asyncio.to_thread(read_marker, settings.kafka)
    after = await outbox.position(database)
    replaced = await why_replaced(database, settings, topics)
    reason = replaced or mismatch(marker, before, after)
    if standing.is_recovering:
        return Check("behind" if standing.is_recovering_by_itself else "halted", marker, after)
    if (is_ahead(marker, after) and not replaced) or (standing.was_replaced and reason is None):
        return Check("behind", marker, after)
    if reason:
        reason = f"{reason}. {ADVICE}"
        log.error("Halted: %s", reason)
    else:
        await _record_topics(database, topics)
    await outbox.set_halted(database, reason)
    # Where it is Kafka that has lost something, the jobs in flight go on, so that their files are saved.
    if not (standing.was_replaced or standing.is_checked or is_ahead(marker, after)):
        await fit.mark_checked(database, standing.server)
    return Check("halted" if reason else "fits", marker, after)


async def _record_topics(database: Database, topics: Topics) -> None:
    lost = topics.replaced(await fit.topic_ids(database))
    await fit.record_topics(database, topics.ids, lost)
    for name in lost:
        log.warning("%s was deleted and made again. `jobrelay replay --republish` sends what it has lost.", name)


async def save_log_offsets(database: Database, kafka: KafkaSettings) -> None:
    """They are read first and stored after, so a copy of the ledger that has them has all that is before them."""
    generation = await fit.generation(database)

    def read() -> fit.Offsets:
        streams = {topic(kafka, stream): stream for stream in (TRANSITIONS, GROUP_TRANSITIONS, EVENTS)}
        offsets: fit.Offsets = {stream: {} for stream in streams.values()}
        for span in plan(kafka, list(streams)):
            stream, group = streams[span.topic], processor_group(kafka, generation)
            applied = committed_and_first(kafka, group, span.topic, span.partition)[0] if stream == EVENTS else span.end
            offsets[stream][span.partition] = applied
        return offsets

    await fit.save_log_offsets(database, await asyncio.to_thread(read), generation)
