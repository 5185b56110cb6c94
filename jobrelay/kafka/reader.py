"""Reads committed records outside any consumer group. Every call here blocks."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import UTC, datetime

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition
from msgspec import Struct

from jobrelay.kafka.admin import ADMIN_SECONDS, connect
from jobrelay.kafka.clients import client_options
from jobrelay.kafka.topics import as_outage
from jobrelay.schemas.errors import JobrelayError, Unavailable
from jobrelay.settings import KafkaSettings

BATCH_RECORDS = 4000
POLL_SECONDS = 0.1
QUIET_POLLS_MAX = 300
_NEVER = 2**62
_NO_LEADER = (KafkaError.NOT_LEADER_FOR_PARTITION, KafkaError.LEADER_NOT_AVAILABLE)

# Starts a stage with a name and a number of records, if known, and returns what to call as records are done.
Stage = Callable[[str, int | None], Callable[[int], None]]


class Bounds(Struct, frozen=True, kw_only=True):
    since: datetime | None = None
    until: datetime | None = None
    partition: int | None = None
    from_offset: int = 0
    to_offset: int | None = None  # The last one to read.


class Span(Struct, frozen=True):
    topic: str
    partition: int
    start: int
    end: int  # The first offset not to read.


@contextmanager
def reading(kafka: KafkaSettings, *, committed: bool = True, group: str | None = None) -> Iterator[Consumer]:
    """Open a consumer for assigned partitions. It joins no group and stores no offset."""
    options = {
        "group.id": group or f"{kafka.topic_prefix}.reader",
        "enable.auto.commit": False,
        "enable.partition.eof": True,
        "auto.offset.reset": "earliest",
        "isolation.level": "read_committed" if committed else "read_uncommitted",
        "fetch.wait.max.ms": 100,
        "fetch.queue.backoff.ms": 10,  # The default idles a second whenever the local queue has filled.
        "queued.max.messages.kbytes": 32 * 1024,
    }
    with as_outage(), closing(Consumer(client_options(kafka) | options)) as reader:
        yield reader


def plan(kafka: KafkaSettings, names: Sequence[str], bounds: Bounds | None = None) -> list[Span]:
    """Return the offsets that each partition holds now, within the bounds. Open transactions are included."""
    bounds = bounds or Bounds()
    spans = []
    if kafka.protocol != "PLAINTEXT":
        connect(kafka)  # A consumer reports a refused login as an outage, so check the login first.
    with reading(kafka, committed=False) as reader:
        for name in names:
            found = reader.list_topics(name, timeout=ADMIN_SECONDS).topics[name]
            if found.error:
                raise Unavailable(f"Cannot read the topic {name}", f"{found.error.str()}. Has `jobrelay migrate` run?")
            if bounds.partition not in (None, *found.partitions):
                raise JobrelayError(f"{name} has partitions 0 to {len(found.partitions) - 1}.")
            chosen = sorted(found.partitions) if bounds.partition is None else [bounds.partition]
            spans += [_span(reader, name, partition, bounds) for partition in chosen]
    return spans


def _span(reader: Consumer, name: str, partition: int, bounds: Bounds) -> Span:
    first, end = watermarks(reader, name, partition)

    def offset_at(moment: datetime) -> int:
        asked = TopicPartition(name, partition, max(0, int(moment.timestamp() * 1000)))
        offset: int = reader.offsets_for_times([asked], timeout=ADMIN_SECONDS)[0].offset
        return end if offset < 0 else offset

    start = max(first, bounds.from_offset, offset_at(bounds.since) if bounds.since else 0)
    last = _NEVER if bounds.to_offset is None else bounds.to_offset
    return Span(
        name, partition, start, max(start, min(end, last + 1, offset_at(bounds.until) if bounds.until else end))
    )


def watermarks(reader: Consumer, name: str, partition: int, seconds: float = ADMIN_SECONDS) -> tuple[int, int]:
    """Return a partition's first offset, and the one after its last. A new or moving leader is waited for."""
    give_up_at = time.monotonic() + seconds
    while (left := give_up_at - time.monotonic()) > 0:
        try:
            if offsets := reader.get_watermark_offsets(TopicPartition(name, partition), timeout=left):
                return offsets
        except KafkaException as error:
            if error.args[0].code() not in _NO_LEADER:
                raise
        time.sleep(POLL_SECONDS)
    raise Unavailable("Kafka is unavailable", f"it did not say where {name} begins and ends")


def first_records(reader: Consumer, starts: list[TopicPartition], seconds: float) -> list[Message]:
    """Return the record at each of these places, unless its partition ends there."""
    waiting, firsts = {(it.topic, it.partition): it for it in starts}, []
    give_up_at = time.monotonic() + seconds
    reader.assign(starts)
    while waiting:
        if (message := reader.poll(max(0, give_up_at - time.monotonic()))) is None:
            raise Unavailable("Kafka is unavailable", f"no answer in {seconds:.3g} seconds")
        if start := waiting.pop((message.topic() or "", message.partition() or 0), None):
            reader.pause([start])
            firsts += [] if message.error() else [message]
    return firsts


def read_spans(kafka: KafkaSettings, spans: Sequence[Span], *, committed: bool = True) -> Iterator[list[Message]]:
    """Yield batches of records, in order within each partition."""
    ends = {(span.topic, span.partition): span.end for span in spans if span.start < span.end}
    following, quiet_polls = _NEVER in ends.values(), 0
    with reading(kafka, committed=committed) as reader:
        reader.assign([TopicPartition(it.topic, it.partition, it.start) for it in spans if it.start < it.end])
        while ends:
            messages = reader.consume(BATCH_RECORDS, POLL_SECONDS)
            quiet_polls = 0 if messages or following else quiet_polls + 1
            if quiet_polls > QUIET_POLLS_MAX:
                raise Unavailable("Kafka is unavailable", "it stopped sending records")
            batch = []
            for message in messages:
                place, error = (message.topic() or "", message.partition() or 0), message.error()
                if error and error.code() != KafkaError._PARTITION_EOF:
                    raise KafkaException(error)
                offset, end = message.offset() or 0, ends.get(place, 0)
                if not error and offset < end:
                    batch.append(message)
                # The end-of-partition event can come early, while a transaction is open. So compare offsets.
                if end and offset + (not error) >= end:
                    del ends[place]
                    reader.pause([TopicPartition(*place)])
            if batch:
                yield batch


def read_in_stage(kafka: KafkaSettings, spans: Sequence[Span], stage: Stage, name: str) -> Iterator[list[Message]]:
    """Like `read_spans`, but reports progress. The total is in offsets, which transaction markers also use up."""
    left = sum(span.end - span.start for span in spans)
    advance = stage(name, left)
    for batch in read_spans(kafka, spans):
        yield batch
        advance(len(batch))
        left -= len(batch)
    advance(left)


def read_topics(
    kafka: KafkaSettings, names: Sequence[str], *, from_start: bool = True, follow: bool = False
) -> Iterator[Message]:
    spans = [
        Span(span.topic, span.partition, span.start if from_start else span.end, _NEVER if follow else span.end)
        for span in plan(kafka, names)
    ]
    for batch in read_spans(kafka, spans):
        yield from batch


def _first_times(kafka: KafkaSettings, spans: Sequence[Span]) -> dict[tuple[str | None, int | None], datetime]:
    firsts = [Span(it.topic, it.partition, it.start, min(it.end, it.start + 16)) for it in spans]
    times: dict[tuple[str | None, int | None], datetime] = {}
    for batch in read_spans(kafka, firsts):
        for it in batch:
            times.setdefault((it.topic(), it.partition()), datetime.fromtimestamp(it.timestamp()[1] / 1000, UTC))
    return times


def oldest_time(kafka: KafkaSettings, name: str) -> datetime | None:
    """Return the time of a topic's oldest record."""
    return min(_first_times(kafka, plan(kafka, [name])).values(), default=None)


def whole_since(kafka: KafkaSettings, names: Sequence[str]) -> datetime | None:
    """Return the time from which these topics are complete, or None if retention has deleted nothing."""
    cut = [span for span in plan(kafka, names) if span.start > 0]
    times = _first_times(kafka, cut)
    return max((times.get((it.topic, it.partition), datetime.now(UTC)) for it in cut), default=None)


def committed_and_first(kafka: KafkaSettings, group: str, name: str, partition: int) -> tuple[int, int]:
    """Return the next offset that a group will read, and the first offset that retention has left."""
    with reading(kafka, group=group) as reader:
        committed = reader.committed([TopicPartition(name, partition)], timeout=ADMIN_SECONDS)[0].offset
        return max(committed, 0), watermarks(reader, name, partition)[0]


def start_group(kafka: KafkaSettings, group: str, after: Sequence[Span]) -> None:
    """Make a group that has no members yet begin where these spans end."""
    with reading(kafka, group=group) as reader:
        reader.commit(offsets=[TopicPartition(it.topic, it.partition, it.end) for it in after], asynchronous=False)
