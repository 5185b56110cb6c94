"""Writes and reads the `revocations` topic, which is compacted and has one partition. Every call here blocks."""

from collections.abc import Sequence

import msgspec
from confluent_kafka import KafkaError, KafkaException, Producer, TopicCollection

from jobrelay.kafka.admin import ADMIN_SECONDS, connect
from jobrelay.kafka.clients import producer_options
from jobrelay.kafka.reader import Bounds, plan, read_spans
from jobrelay.kafka.topics import REVOCATIONS, topic, unavailable
from jobrelay.schemas.errors import Unavailable
from jobrelay.schemas.revocations import Revocation
from jobrelay.settings import KafkaSettings


def topic_id(kafka: KafkaSettings) -> str:
    """A topic that is made again, here or on another cluster, has a new id."""
    admin, name = connect(kafka)[0], topic(kafka, REVOCATIONS)
    try:
        answers = admin.describe_topics(TopicCollection([name]), request_timeout=ADMIN_SECONDS)
        return str(answers[name].result().topic_id)
    except KafkaException as error:
        raise Unavailable(f"Cannot read the topic {name}", error.args[0].str()) from None


def send(kafka: KafkaSettings, revocations: Sequence[Revocation], seconds: int = ADMIN_SECONDS) -> None:
    """Return once the broker has them all. A repeat is harmless, so the producer need not wait for an id."""
    errors: list[KafkaError | None] = []
    options = {"enable.idempotence": False, "message.timeout.ms": seconds * 1000}
    producer, name = Producer(producer_options(kafka) | options), topic(kafka, REVOCATIONS)
    try:
        for it in revocations:
            value = msgspec.json.encode(it)
            producer.produce(name, value, it.key, partition=0, on_delivery=lambda error, _: errors.append(error))
        producer.flush()
    except KafkaException as error:
        raise unavailable(error) from None
    if failure := next(filter(None, errors), None):
        raise unavailable(failure)


def read_from(kafka: KafkaSettings, offset: int) -> tuple[list[Revocation], int]:
    """Return the revocations from this offset on, and the offset after them."""
    spans = plan(kafka, [topic(kafka, REVOCATIONS)], Bounds(partition=0, from_offset=offset))
    records = (message.value() or b"" for batch in read_spans(kafka, spans) for message in batch)
    return [msgspec.json.decode(record, type=Revocation) for record in records], spans[0].end
