"""A log of provider events that nothing has read yet, and a ledger that has their jobs as queued."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from confluent_kafka import Message

from bench.api import Api
from bench.checks import Failed, expect
from bench.cloning import Copies, fill, ordered_name, scattered_name
from bench.rig import Rig
from bench.standard_job import open_setting
from bench.systems.relay import Relay
from jobrelay.server.roles import ROLES

# Of each job's webhooks. Replicate repeats `processing` as logs grow, and any webhook may come twice.
STATUSES = ("processing", "processing", "processing", "succeeded", "succeeded")
JOBS_INTERLEAVED = 1000


@dataclass(frozen=True)
class Backlog:
    relay: Relay
    jobs: int  # With the real one that the others are copies of.
    events: int

    def check_ledger(self) -> None:
        """Every job ran and has its provider's end. That a state is recorded once, the schema ensures."""
        ended = self.relay.sql("SELECT count(*) FROM jobs WHERE latch ->> 'state' = 'completed'")
        ran = self.relay.sql("SELECT count(*) FROM timeline WHERE state = 'running'")
        expect("Jobs that ran, and jobs with an end", (ran[0][0], ended[0][0]), (self.jobs, self.jobs))
        for table in ("reviews", "dead_letters", "unmatched_events"):
            expect(f"Rows in {table}", self.relay.sql(f"SELECT count(*) FROM {table}")[0][0], 0)


@contextmanager
def open_backlog(rig: Rig, events: int) -> Iterator[Backlog]:
    """Events and rows are copied from jobs that really ran, so they are just what jobrelay writes."""
    numbers = range(events // len(STATUSES))
    with open_setting(rig) as setting:
        relay = Relay(setting)
        with relay.serving([list(ROLES)]) as serving, closing(Api(serving.target)) as api:
            setting.driver.aim(serving.target)
            ended, queued = Copies(api.completed_job(), numbers), Copies(api.queued_job(), numbers)
            setting.driver.settle()
        fill(relay, [queued])
        _write_log(rig, relay.events_topic, ended)
        yield Backlog(relay, len(numbers) + 1, rig.topics.length(relay.events_topic))


def _write_log(rig: Rig, topic: str, copies: Copies) -> None:
    real = list(rig.topics.read(topic))
    originals = [_with_status(real, status) for status in STATUSES]
    job, (provider_job, key) = copies.ordered_names[0].encode(), (it.encode() for it in copies.scattered_names)
    producer = rig.topics.producer({"linger.ms": 20})
    for start in copies.numbers[::JOBS_INTERLEAVED]:
        numbers = copies.numbers[start : start + JOBS_INTERLEAVED]
        names = [(ordered_name(number).encode(), scattered_name(number).encode()) for number in numbers]
        for original in originals:
            record_key, value = original.key(), original.value().replace(key, provider_job)
            for ordered, scattered in names:
                copy = value.replace(job, ordered).replace(provider_job, scattered)
                producer.produce(topic, copy, record_key.replace(provider_job, scattered))
        producer.flush()


def _with_status(records: list[Message], status: str) -> Message:
    for record in records:
        if f'"status":"{status}"'.encode() in record.value():
            return record
    raise Failed(f"A standard job left no {status} event in the log.")
