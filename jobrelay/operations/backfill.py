"""Sends past completions, with their ids, to a new subscriber's topic."""

import asyncio
import hashlib
import re

import msgspec
from confluent_kafka import KafkaError, Message, Producer

from jobrelay.kafka.clients import producer_options
from jobrelay.kafka.reader import Bounds, Stage, plan, read_in_stage
from jobrelay.kafka.topics import as_outage, completion_topics, create_topics, own_topics, unavailable
from jobrelay.ledger.database import Database
from jobrelay.ledger.recovery import standings
from jobrelay.operations.replay import Selection
from jobrelay.runtime.threads import in_thread
from jobrelay.schemas.errors import JobrelayError
from jobrelay.schemas.events import Completion
from jobrelay.settings import Settings

ORIGIN_HEADER = "jobrelay-origin"


class Backfill:
    """Each copy has a header that names its source record. A rerun reads the target topic to learn where to resume."""

    def __init__(
        self, settings: Settings, database: Database, target: str, bounds: Bounds, selection: Selection
    ) -> None:
        if not re.fullmatch(r"(?!\.\.?$)[A-Za-z0-9._-]{1,249}", target):
            raise JobrelayError(f"{target!r} is no topic name. One has up to 249 letters, digits, `.`, `_` and `-`.")
        if target in own_topics(settings):
            raise JobrelayError(f"{target} is one of jobrelay's own topics. Name a new one.")
        self._settings = settings
        self._database = database
        self._target = target
        self._selection = selection
        # A run's id leaves out the bounds, because "the last day" means other times on a rerun.
        self._run = hashlib.sha256(msgspec.json.encode(selection)).hexdigest()[:12]
        self.spans = plan(settings.kafka, completion_topics(settings), bounds)

    async def run(self, stage: Stage) -> int:
        """Returns how many it sent."""
        kafka = self._settings.kafka
        await asyncio.to_thread(create_topics, self._settings, self._target)
        partitions, copied = await asyncio.to_thread(self._read_target, stage)
        # With the gapless guarantee, a failed send cannot leave a hole among the records copied from a partition.
        gapless = {"enable.gapless.guarantee": True, "message.timeout.ms": 30_000}
        # This hides a warning about that option.
        producer = Producer(producer_options(kafka) | gapless | {"log_level": 3})
        sent = 0
        async for batch in in_thread(read_in_stage(kafka, self.spans, stage, "Offsets")):
            fresh = [it for it in batch if not any(it.offset() in run for run in copied.get(_place(it), ()))]
            jobs = await standings(self._database, set(map(_job_id, fresh)))
            chosen = [it for it in fresh if self._selection.takes(jobs.get(_job_id(it))) and self._of_provider(it)]
            await asyncio.to_thread(self._send, producer, chosen, partitions)
            sent += len(chosen)
        return sent

    def _of_provider(self, message: Message) -> bool:
        wanted = self._selection.provider
        return wanted is None or msgspec.json.decode(message.value() or b"", type=Completion).data.provider == wanted

    def _read_target(self, stage: Stage) -> tuple[int, dict[str, list[range]]]:
        """Return the target's partition count, and the offsets of each source partition that earlier runs covered."""
        spans = plan(self._settings.kafka, [self._target])
        reached: dict[tuple[str, int], int] = {}
        for batch in read_in_stage(self._settings.kafka, spans, stage, "Offsets of the target"):
            for message in batch:
                origin = dict(message.headers() or ()).get(ORIGIN_HEADER)
                if isinstance(origin, bytes) and origin.startswith(self._run.encode()):
                    _, place, start, offset = origin.decode().split()
                    reached[place, int(start)] = max(int(offset), reached.get((place, int(start)), 0))
        copied: dict[str, list[range]] = {}
        for (place, first), last in reached.items():
            copied.setdefault(place, []).append(range(first, last + 1))
        return len(spans), copied

    def _send(self, producer: Producer, messages: list[Message], partitions: int) -> None:
        failures: list[KafkaError] = []
        starts = {f"{span.topic}/{span.partition}": span.start for span in self.spans}
        with as_outage():
            for message in messages:
                origin = f"{self._run} {_place(message)} {starts[_place(message)]} {message.offset()}"
                producer.produce(
                    self._target,
                    message.value(),
                    message.key(),
                    partition=(message.partition() or 0) % partitions,
                    headers={**dict(message.headers() or ()), ORIGIN_HEADER: origin},
                    on_delivery=lambda error, _: failures.append(error) if error else None,
                )
            producer.flush()
        if failures:
            raise unavailable(failures[0])


def _job_id(message: Message) -> str:
    return (message.key() or b"").decode()


def _place(message: Message) -> str:
    return f"{message.topic()}/{message.partition()}"
