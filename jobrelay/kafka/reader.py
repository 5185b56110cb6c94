"""Reads a whole topic's committed records, outside any consumer group."""

from collections.abc import Iterator

from confluent_kafka import OFFSET_BEGINNING, OFFSET_END, KafkaError, KafkaException, Message, TopicPartition

from jobrelay.kafka.clients import open_reader
from jobrelay.kafka.topics import ADMIN_SECONDS, unavailable
from jobrelay.schemas.errors import JobrelayError
from jobrelay.schemas.settings import KafkaSettings


def read_topic(kafka: KafkaSettings, name: str, *, from_start: bool = True, follow: bool = False) -> Iterator[Message]:
    """Blocks. Without `follow`, it ends once it has reached the end of each partition."""
    reader = open_reader(kafka)
    try:
        found = reader.list_topics(name, timeout=ADMIN_SECONDS).topics[name]
        if found.error:
            raise JobrelayError(f"Cannot read the topic {name}: {found.error.str()}. Has `jobrelay migrate` run?")
        offset = OFFSET_BEGINNING if from_start else OFFSET_END
        reader.assign([TopicPartition(name, partition, offset) for partition in found.partitions])
        unfinished: set[int | None] = set(found.partitions)
        while follow or unfinished:
            message = reader.poll(0.5)
            if message is None:
                continue
            error = message.error()
            if error is None:
                yield message
            elif error.code() == KafkaError._PARTITION_EOF:
                unfinished.discard(message.partition())
            else:
                raise KafkaException(error)
    except KafkaException as error:
        raise unavailable(error) from None
    finally:
        reader.close()
