"""Keeps the ledger's revocations and Kafka's the same, so that losing either server undoes none.

A revocation only ever takes something away, and of a budget's or a pause's values the latest holds. So each is copied
at least once, in any order and by any process, and needs none of the publisher's protocol.
"""

import asyncio
import time

from jobrelay.kafka import revocations as in_kafka
from jobrelay.ledger import revocations
from jobrelay.ledger.database import Database
from jobrelay.runtime.loops import Alarm, repeat
from jobrelay.schemas.errors import JobrelayError, Unavailable
from jobrelay.settings import KafkaSettings

SEND_SECONDS = 1
COMPARE_SECONDS = 30
BATCH = 5000


async def restore_revocations(database: Database, kafka: KafkaSettings) -> None:
    """Apply all of them. A recovery does this after it has imported the files that they may name."""
    await _compare(database, kafka)
    await revocations.enforce(database)


async def _compare(database: Database, kafka: KafkaSettings) -> bool:
    """Return whether Kafka had a revocation that the ledger lacked."""
    try:
        topic_id = await asyncio.to_thread(in_kafka.topic_id, kafka)
        start = await revocations.follow_topic(database, topic_id)
        found, end = await asyncio.to_thread(in_kafka.read_from, kafka, start)
    except JobrelayError as error:
        # A missing topic or a refused login is waited out too, like an outage.
        raise Unavailable("The revocations cannot be compared with Kafka's", error) from None
    return end > start and await revocations.learn(database, found, topic_id, start, end)


class RevocationMirror:
    def __init__(self, database: Database, kafka: KafkaSettings) -> None:
        self._database = database
        self._kafka = kafka
        self._server: str | None = None
        self._compare_at = 0.0

    async def run(self, stop: asyncio.Event) -> None:
        await repeat("The copy of revocations", self._step, Alarm(), stop)

    async def _step(self) -> float:
        server, unsent = await revocations.unsent(self._database, BATCH)
        if unsent:
            await asyncio.to_thread(in_kafka.send, self._kafka, unsent)
            await revocations.mark_sent(self._database, unsent)
        # A server that starts from a disk snapshot looks merely restarted, and is not recovered if no job moved.
        is_new = server != self._server
        if is_new or time.monotonic() >= self._compare_at:
            self._server = None  # If this is cut short, the next step does all of it again.
            if await _compare(self._database, self._kafka) or is_new:
                await revocations.enforce(self._database)
            self._server, self._compare_at = server, time.monotonic() + COMPARE_SECONDS
        return 0 if unsent else SEND_SECONDS
