"""Finds the records of one key near given times. Kafka has no index by key, so the search is bounded. It blocks."""

import time
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from aiokafka.partitioner import murmur2  # type: ignore[import-untyped]
from confluent_kafka import Message

from jobrelay.kafka.reader import Bounds, Span, plan, read_spans
from jobrelay.settings import KafkaSettings

RECORDS_READ_MAX = 20_000
FOUND_MAX = 200
SECONDS_MAX = 3


class Found(NamedTuple):
    messages: list[Message]
    is_whole: bool  # True if every record from the first start to the end was read.


def find_by_key(kafka: KafkaSettings, name: str, key: str, starts: Sequence[datetime], until: datetime | None) -> Found:
    """Read from the first start to `until`. If a limit stops that read, try again from the next start."""
    wanted = key.encode()
    found: dict[int, Message] = {}
    for number, since in enumerate(starts):
        spans = plan(kafka, [name], Bounds(since=since, until=until))
        if _read(kafka, spans[(murmur2(wanted) & 0x7FFFFFFF) % len(spans)], wanted, found):
            return Found([found[offset] for offset in sorted(found)], number == 0)
    return Found([found[offset] for offset in sorted(found)], False)


def _read(kafka: KafkaSettings, span: Span, key: bytes, found: dict[int, Message]) -> bool:
    """Add the key's records to `found`, and return whether the read reached the span's end."""
    end, give_up_at = min(span.end, span.start + RECORDS_READ_MAX), time.monotonic() + SECONDS_MAX
    room = FOUND_MAX
    for batch in read_spans(kafka, [Span(span.topic, span.partition, span.start, end)]):
        hits = [message for message in batch if message.key() == key]
        found |= {message.offset() or 0: message for message in hits[:room]}
        room -= len(hits)
        if room < 0 or (time.monotonic() > give_up_at and (batch[-1].offset() or 0) + 1 < end):
            return False
    return end == span.end
