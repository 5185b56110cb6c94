"""How far the processor group is behind the provider events."""

import time

from confluent_kafka import Consumer, TopicPartition

from jobrelay.kafka.reader import first_records, reading, watermarks
from jobrelay.kafka.topics import EVENTS, processor_group, topic, unavailable
from jobrelay.schemas.errors import Unavailable
from jobrelay.schemas.stats import ConsumerLag
from jobrelay.settings import KafkaSettings


class _Deadline:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._at = time.monotonic() + seconds

    def left(self) -> float:
        if (seconds := self._at - time.monotonic()) < 0.001:
            raise Unavailable("Kafka is unavailable", f"no answer in {self._seconds:g} seconds")
        return seconds


def processor_lag(kafka: KafkaSettings, generation: str | None, seconds: float) -> ConsumerLag:
    """This blocks for `seconds` at most. It neither joins the group nor commits for it."""
    deadline = _Deadline(seconds)
    with reading(kafka, committed=False, group=processor_group(kafka, generation)) as reader:
        behind = _unread(reader, topic(kafka, EVENTS), deadline)
        firsts = first_records(reader, [start for start, _ in behind], deadline.left())
    # A count alone cannot tell a burst from a stopped processor, so the oldest unread record's age comes with it.
    age = max([0, *(time.time() - it.timestamp()[1] / 1000 for it in firsts)])
    return ConsumerLag(sum(count for _, count in behind), age)


def _unread(reader: Consumer, name: str, deadline: _Deadline) -> list[tuple[TopicPartition, int]]:
    """Return where the unread records start and how many there are, for each partition that has any."""
    found = reader.list_topics(name, timeout=deadline.left()).topics[name]
    if found.error:
        raise unavailable(found.error)
    behind = []
    for place in reader.committed([TopicPartition(name, it) for it in found.partitions], timeout=deadline.left()):
        first, end = watermarks(reader, name, place.partition, deadline.left())
        if (start := max(place.offset, first)) < end:
            behind.append((TopicPartition(name, place.partition, start), end - start))
    return behind
