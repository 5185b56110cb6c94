"""Publishes the events of ended groups again, if Kafka has lost them."""

import asyncio
from datetime import datetime

from jobrelay.kafka.reader import Bounds, plan, read_spans
from jobrelay.kafka.topics import GROUPS, topic
from jobrelay.ledger import groups
from jobrelay.ledger.ledger import Ledger
from jobrelay.ledger.recovery import outbox_rows
from jobrelay.runtime.threads import in_thread
from jobrelay.streams.blockages import CLOCK_MARGIN


async def republish_groups(ledger: Ledger, since: datetime, until: datetime | None, tenant: str | None) -> int:
    """Queue those that are in neither the outbox nor the topic, and return how many. It is safe to repeat."""
    kafka, missing = ledger.settings.kafka, await groups.ended_between(ledger.database, since, until, tenant)
    if not missing:
        return 0
    # The outbox is read first, since an event leaves it only after Kafka has it.
    async for _, events in outbox_rows(ledger.database):
        for event in events:
            if event.stream == GROUPS:
                missing.pop(event.job_id, None)
    spans = await asyncio.to_thread(plan, kafka, [topic(kafka, GROUPS)], Bounds(since=since - CLOCK_MARGIN))
    async for records in in_thread(read_spans(kafka, spans)):
        for record in records:
            missing.pop((record.key() or b"").decode(errors="replace"), None)
    return await groups.announce_again(ledger, missing)
