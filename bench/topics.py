"""The benchmark's own use of Kafka."""

import time
from collections.abc import Iterator
from contextlib import closing

from confluent_kafka import Consumer, Message, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from jobrelay.kafka.reader import plan, read_topics
from jobrelay.settings import KafkaSettings

TIMEOUT_SECONDS = 30


class Topics:
    def __init__(self, bootstrap_servers: str) -> None:
        self.bootstrap_servers = bootstrap_servers
        self._settings = KafkaSettings(bootstrap_servers=bootstrap_servers)
        self._options = {"bootstrap.servers": bootstrap_servers, "enable.metrics.push": False, "log_level": 2}
        self._admin = AdminClient(self._options)

    def create(self, name: str) -> str:
        """With as many partitions as jobrelay gives its own."""
        self._admin.create_topics([NewTopic(name, self._settings.partitions, 1)])[name].result()
        return name

    def delete_all(self, mark: str) -> None:
        if names := [name for name in self._admin.list_topics(timeout=TIMEOUT_SECONDS).topics if mark in name]:
            for deletion in self._admin.delete_topics(names).values():
                deletion.result()

    def producer(self, options: dict[str, object]) -> Producer:
        return Producer(self._options | {"partitioner": "murmur2_random", "enable.idempotence": True} | options)

    def consumer(self, group: str) -> Consumer:
        options = {"group.id": group, "enable.auto.commit": False, "isolation.level": "read_committed"}
        return Consumer(self._options | options | {"fetch.wait.max.ms": 100})

    def partitions(self, name: str) -> list[TopicPartition]:
        return [TopicPartition(name, span.partition, span.start) for span in plan(self._settings, [name])]

    def length(self, name: str) -> int:
        return sum(span.end for span in plan(self._settings, [name]))

    def read(self, name: str) -> Iterator[Message]:
        """Every committed record."""
        return read_topics(self._settings, [name])

    def warm_up(self, seconds: float) -> None:
        """Or the first system to run would pay for compiling the broker's hot paths."""
        name, end = self.create("warm-up"), time.monotonic() + seconds
        plain = self.producer({"linger.ms": 0, "batch.num.messages": 1})
        transactional = self.producer({"linger.ms": 0, "transactional.id": name, "retry.backoff.ms": 1})
        transactional.init_transactions(TIMEOUT_SECONDS)
        with closing(self.consumer(name)) as reader:
            reader.assign(self.partitions(name))
            while time.monotonic() < end:
                transactional.begin_transaction()
                for number, producer in enumerate([plain] * 8 + [transactional] * 2):
                    producer.produce(name, bytes(1200), str(number))
                transactional.commit_transaction(TIMEOUT_SECONDS)
                plain.flush(TIMEOUT_SECONDS)
                reader.consume(1000, 0)
        self.delete_all(name)
