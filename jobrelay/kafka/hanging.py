"""Finds transactions that hang on our topics, and ends our own.

A broker can drop the marker that ends a transaction on one partition (KAFKA-20734). The coordinator counts the
transaction as over, so no timeout ends it, and that partition's `read_committed` readers stop at its first record.
"""

import asyncio
import time
from collections.abc import Collection

import aiokafka  # type: ignore[import-untyped]
from confluent_kafka import IsolationLevel, TopicPartition
from confluent_kafka.admin import AdminClient, OffsetSpec

from jobrelay.kafka.admin import ADMIN_SECONDS
from jobrelay.kafka.identity import find_topics
from jobrelay.kafka.reader import first_records, reading
from jobrelay.kafka.tls import tls_context
from jobrelay.kafka.token_provider import TokenProvider
from jobrelay.kafka.topics import as_outage
from jobrelay.kafka.transactions import CALL_SECONDS, TRANSACTION_SECONDS, transactional_id
from jobrelay.schemas.errors import Unavailable
from jobrelay.schemas.stats import HangingTransaction
from jobrelay.settings import KafkaSettings, Settings

# Kafka aborts one of ours within ten seconds of its timeout, so one that is this old will not end by itself.
HANGING_SECONDS = 3 * TRANSACTION_SECONDS


def find_hanging(settings: Settings, seconds: float = ADMIN_SECONDS) -> list[HangingTransaction]:
    """Return each partition whose last stable offset is held back by an old record. Blocks."""
    admin, _, topics = find_topics(settings, seconds)
    places = [TopicPartition(topic.name, it.id) for topic in topics for it in topic.partitions if it.leader]
    with as_outage():
        ends = _ends(admin, places, IsolationLevel.READ_UNCOMMITTED, seconds)
        stable = _ends(admin, places, IsolationLevel.READ_COMMITTED, seconds)
    # A partition that has just lost its leader may be missing from either answer, or have a negative offset.
    held = [TopicPartition(*place, offset) for place, offset in stable.items() if 0 <= offset < ends.get(place, 0)]
    if not held:
        return []
    with reading(settings.kafka, committed=False) as reader:
        firsts = first_records(reader, held, seconds)
    hanging = []
    for first in firsts:
        if (age := time.time() - first.timestamp()[1] / 1000) > HANGING_SECONDS:
            place = first.topic() or "", first.partition() or 0
            hanging.append(HangingTransaction(*place, stable[place], ends[place], age))
    return sorted(hanging, key=lambda it: (it.topic, it.partition))


def _ends(
    admin: AdminClient, places: list[TopicPartition], level: IsolationLevel, seconds: float
) -> dict[tuple[str, int], int]:
    asked = {place: OffsetSpec.latest() for place in places}  # type: ignore[no-untyped-call]
    answers = admin.list_offsets(asked, isolation_level=level, request_timeout=seconds) if asked else {}
    return {(it.topic, it.partition): end.result().offset for it, end in answers.items() if not end.exception()}


async def commit_hanging(kafka: KafkaSettings, ledger_id: str, hanging: Collection[HangingTransaction]) -> None:
    """Write our commit marker to these partitions, with no record. This fences every writer of the ledger.

    A marker ends whatever its producer has open on a partition, and nothing of anyone else's. librdkafka cannot add a
    partition to a transaction without a record, so this uses aiokafka.
    """
    producer = aiokafka.AIOKafkaProducer(
        bootstrap_servers=[server.strip() for server in kafka.bootstrap_servers.split(",")],
        transactional_id=transactional_id(kafka, ledger_id),
        transaction_timeout_ms=TRANSACTION_SECONDS * 1000,
        security_protocol=kafka.protocol,
        ssl_context=tls_context(kafka),
        sasl_mechanism=kafka.wire_mechanism,
        sasl_oauth_token_provider=TokenProvider(kafka),
        sasl_plain_username=kafka.username,
        sasl_plain_password=kafka.password and kafka.password.get_secret_value(),
    )
    try:
        async with asyncio.timeout(CALL_SECONDS):
            await producer.start()
            async with producer.transaction():
                for it in hanging:
                    producer._txn_manager.maybe_add_partition_to_txn(aiokafka.TopicPartition(it.topic, it.partition))
    except (aiokafka.errors.KafkaError, TimeoutError) as error:
        raise Unavailable("Kafka is unavailable", repr(error)) from None
    finally:
        await asyncio.wait([asyncio.create_task(producer.stop())], timeout=CALL_SECONDS)


def abort_command(kafka: KafkaSettings, hanging: HangingTransaction) -> str:
    place = f"--topic {hanging.topic} --partition {hanging.partition} --start-offset {hanging.offset}"
    return f"kafka-transactions.sh --bootstrap-server {kafka.bootstrap_servers.replace(' ', '')} abort {place}"
