"""Kafka's half of the protocol that publishes each event exactly once. Every call here blocks.

A batch of events commits in one transaction with a marker that names the batch. A publisher can die after that commit
and before the ledger records it. Its successor reads the last marker to learn whether Kafka has the batch.

All publishers of one ledger share a transactional id. A new writer fences the old one and settles its open transaction,
so a publisher that was only paused cannot commit after the marker has been read.
"""

import time
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import msgspec
from confluent_kafka import Consumer, KafkaError, KafkaException, Message, Producer, TopicPartition

from jobrelay.kafka.clients import producer_options
from jobrelay.kafka.reader import reading, watermarks
from jobrelay.kafka.topics import COMPLETIONS, GROUPS, MARKERS, as_outage, private_topic, topic, unavailable
from jobrelay.schemas.errors import Unavailable
from jobrelay.schemas.events import Outgoing
from jobrelay.schemas.marker import Marker
from jobrelay.settings import KafkaSettings, Settings

CALL_SECONDS = 10
# A dead publisher's open transaction holds readers back this long, unless a successor fences it first.
TRANSACTION_SECONDS = 20
FIRST_WINDOW = 64

_CONTENT_TYPES = dict.fromkeys((COMPLETIONS, GROUPS), "application/cloudevents+json")

# These come from a topic's own settings, such as a low `max.message.bytes`.
_REFUSALS = (
    KafkaError.MSG_SIZE_TOO_LARGE,
    KafkaError.RECORD_LIST_TOO_LARGE,
    KafkaError.INVALID_RECORD,
    KafkaError.INVALID_TIMESTAMP,
    KafkaError.POLICY_VIOLATION,
)


def transactional_id(kafka: KafkaSettings, owner: str) -> str:
    return f"{kafka.topic_prefix}.publisher.{owner}"


class TransactionalWriter:
    """Creating a writer fences every earlier one. After any error, it must not be used again."""

    def __init__(self, settings: Settings, ledger_id: str) -> None:
        self.refusals: dict[str, str] = {}  # Each private topic that has refused a record, with its reason.
        self._settings = settings
        self._kafka = kafka = settings.kafka
        options = {
            "transactional.id": transactional_id(kafka, ledger_id),
            "transaction.timeout.ms": TRANSACTION_SECONDS * 1000,
            "queue.buffering.max.messages": 0,
            "linger.ms": 5,  # The commit flushes at once; this only gathers a batch's records into few requests.
            "retry.backoff.ms": 10,
        }
        self._producer = Producer(producer_options(kafka) | options)
        with as_outage():
            self._producer.init_transactions(CALL_SECONDS)

    def commit(self, events: Sequence[Outgoing], marker: Marker) -> None:
        """Write events and their marker together. An error leaves the outcome unknown."""
        producer, address = self._producer, cache(self._address)
        try:
            producer.begin_transaction()
            for event in events:
                name, headers, report = address(event.stream, event.tenant, event.type, event.route)
                producer.produce(name, event.value, event.job_id, headers=headers, on_delivery=report)
            producer.produce(topic(self._kafka, MARKERS), msgspec.json.encode(marker), b"marker", partition=0)
            producer.commit_transaction(CALL_SECONDS)
        except KafkaException as error:
            producer.purge(blocking=False)
            raise unavailable(error) from None

    def _address(self, stream: str, tenant: str, event_type: str, route: str | None) -> tuple[str, Any, Any]:
        """Return an event's topic, its headers, and what to call with its delivery report."""
        headers = {"tenant": tenant, "type": event_type, "content-type": _CONTENT_TYPES.get(stream, "application/json")}
        encoded = [(name, value.encode()) for name, value in headers.items()]
        if stream == COMPLETIONS and (private := private_topic(self._settings, tenant, route)):
            return private, encoded, partial(_note_refusal, self.refusals)
        return topic(self._kafka, stream), encoded, None


def _note_refusal(refusals: dict[str, str], error: KafkaError | None, message: Message) -> None:
    if error and error.code() in _REFUSALS:
        refusals[message.topic() or ""] = error.str()


def read_marker(kafka: KafkaSettings) -> Marker | None:
    """Return the last committed marker. This waits until every transaction that has written one has ended."""
    name = topic(kafka, MARKERS)
    with reading(kafka, committed=False) as everything, reading(kafka) as committed:
        first, end = watermarks(everything, name, 0, CALL_SECONDS)
        start, window = end, FIRST_WINDOW
        # The newest markers may all be aborted, so widen the search until it finds a committed one.
        while start > first:
            start, window = max(first, end - window), window * 16
            if value := _last_value(committed, TopicPartition(name, 0, start), end):
                return msgspec.json.decode(value, type=Marker)
        return None


def _last_value(reader: Consumer, start: TopicPartition, end: int) -> bytes | None:
    reader.assign([start])
    last = None
    give_up_at = time.monotonic() + CALL_SECONDS
    while time.monotonic() < give_up_at:
        message = reader.poll(0.2)
        if message is None:
            continue
        error, offset = message.error(), message.offset() or 0
        if error is None:
            last, offset = message.value(), offset + 1
        elif error.code() != KafkaError._PARTITION_EOF:
            raise KafkaException(error)
        if offset >= end:
            return last
    raise Unavailable("Kafka is unavailable", "a transaction on the marker topic is still open")
