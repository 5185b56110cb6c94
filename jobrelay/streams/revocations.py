"""Keeps the ledger's revocations and Kafka's the same, so that losing either server undoes none.

A revocation only ever takes something away, and of a budget's or a pause's values the latest holds. So each is copied
at least once, in any order and by any process, and needs none of the publisher's protocol.
"""

import asyncio
import logging
import time
from functools import cache

from jobrelay.kafka import revocations as in_kafka
from jobrelay.kafka.admin import ADMIN_SECONDS
from jobrelay.ledger import revocations
from jobrelay.ledger.database import Database
from jobrelay.runtime.batching import Batcher
from jobrelay.runtime.loops import Alarm, repeat
from jobrelay.schemas.errors import JobrelayError, Unavailable
from jobrelay.settings import KafkaSettings

log = logging.getLogger(__name__)

SEND_SECONDS = 1
COMPARE_SECONDS = 30
BATCH = 5000
# The longest that one send takes while a caller waits for it.
CALLER_SECONDS = 2


async def send_revocations(database: Database, kafka: KafkaSettings) -> None:
    """Call this between a revocation's commit and its answer, so that no failover undoes one that was confirmed.

    A revocation must work while Kafka is down, so a failure only leaves it to `RevocationMirror`.
    """
    try:
        await _sender(database).submit(kafka)
    except JobrelayError as error:
        log.warning("A revocation, budget or pause is in force, and will be copied to Kafka later: %s", error)


@cache
def _sender(database: Database) -> Batcher[KafkaSettings, None]:
    """Callers share each send, so an outage of Kafka blocks one thread however many they are."""

    async def send(callers: list[KafkaSettings]) -> list[None]:
        await _send_unsent(database, callers[0], CALLER_SECONDS)
        return [None] * len(callers)

    return Batcher(send)


async def _send_unsent(database: Database, kafka: KafkaSettings, seconds: int) -> tuple[str, bool]:
    """Return the name of the running server, and whether there was anything to send."""
    server, unsent = await revocations.unsent(database, BATCH)
    if unsent:
        await asyncio.to_thread(in_kafka.send, kafka, unsent, seconds)
        await revocations.mark_sent(database, unsent)
    return server, bool(unsent)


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
        server, has_sent = await _send_unsent(self._database, self._kafka, ADMIN_SECONDS)
        # A server that starts from a disk snapshot looks merely restarted, and is not recovered if no job moved.
        is_new = server != self._server
        if is_new or time.monotonic() >= self._compare_at:
            self._server = None  # If this is cut short, the next step does all of it again.
            if await _compare(self._database, self._kafka) or is_new:
                await revocations.enforce(self._database)
            self._server, self._compare_at = server, time.monotonic() + COMPARE_SECONDS
        return 0 if has_sent else SEND_SECONDS
