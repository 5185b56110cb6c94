"""A transaction whose marker never reaches a partition, on a real broker."""

import asyncio
import shlex
import subprocess

import msgspec
import pytest
from confluent_kafka import IsolationLevel, Producer

from jobrelay.kafka import hanging
from jobrelay.kafka.hanging import find_hanging
from jobrelay.kafka.transactions import read_marker, transactional_id
from jobrelay.ledger import outbox
from jobrelay.ledger.waiting import Routing
from jobrelay.local.fetch import fetch_jars
from jobrelay.local.kafka import JAVA_OPTIONS, KAFKA_VERSION
from jobrelay.local.programs import find_java
from jobrelay.operations.setup import open_database
from tests.support.kafka_faults import TrustingKafka, end_without_markers, failures_in_kafka, relay_on
from tests.support.metrics import scrape
from tests.support.relay import without
from tests.support.waiting import eventually

pytestmark = pytest.mark.faults


@pytest.fixture(scope="module")
def kafka(tmp_path_factory):
    server = TrustingKafka(tmp_path_factory.mktemp("trusting"))
    yield server
    server.kill()


@pytest.fixture
async def relay(kafka, cluster, tmp_path, monkeypatch):
    """An installation whose publisher has run, and is now stopped."""
    monkeypatch.setattr("jobrelay.kafka.hanging.HANGING_SECONDS", 1)
    monkeypatch.setattr("jobrelay.streams.publisher.WATCH_SECONDS", 0.3)
    monkeypatch.setattr("jobrelay.kafka.transactions.CALL_SECONDS", 4)
    async with relay_on(kafka, cluster, tmp_path) as relay:
        await relay.start(without("publisher"))
        publisher = await relay.start(["publisher"])
        await eventually(lambda: asyncio.to_thread(read_marker, relay.settings.kafka))
        await publisher.stop()
        yield relay


async def publish_and_lose_markers(relay, streams, *, commit=True, retire=False):
    """Do the publisher's work for one batch, on a broker that drops the markers for these topics."""
    kafka, routing = relay.settings.kafka, Routing(lambda *_: None, frozenset(), relay.url)
    async with open_database(relay.settings) as database:
        holder = await eventually(lambda: outbox.hold_lease(database, "", "test", 0))
        batch = await outbox.next_batch(database, holder, await asyncio.to_thread(read_marker, kafka), routing)
        records = [
            (f"{relay.name}.{it.stream}", it.job_id.encode(), it.value, [("type", it.type.encode())])
            for it in batch.events
        ]
        records.append((f"{relay.name}.publisher-markers", b"marker", msgspec.json.encode(batch.marker), []))
        ours, forgotten = transactional_id(kafka, batch.marker.ledger_id), [f"{relay.name}.{it}" for it in streams]
        await end_without_markers(relay.cluster.kafka, ours, records, forgotten, commit=commit)
        if retire:
            await outbox.next_batch(database, holder, batch.marker, routing)
    await eventually(lambda: hanging_on(relay, set(forgotten)))


async def hanging_on(relay, names):
    return {it.topic for it in await asyncio.to_thread(find_hanging, relay.settings)} == names


@pytest.mark.parametrize(
    ("streams", "retire"),
    [
        (["completions"], True),
        (["transitions", "completions", "publisher-markers"], True),
        (["publisher-markers"], False),
    ],
)
async def test_the_publisher_ends_its_own_committed_transaction(relay, streams, retire):
    job = await relay.run()
    await publish_and_lose_markers(relay, streams, retire=retire)
    assert {it.check for it in await failures_in_kafka(relay)} == {"transactions"}

    await relay.start(["publisher"])
    await eventually(lambda: hanging_on(relay, set()))
    assert [it["subject"] for it in await relay.completions()] == [job.job_id]
    await relay.assert_promises([job, await relay.submit()])


@pytest.mark.long
async def test_an_aborted_transaction_is_left_to_the_command_that_doctor_prints(relay, caplog):
    job = await relay.run()
    await publish_and_lose_markers(relay, ["publisher-markers"], commit=False)
    await relay.start(["publisher"])
    [finding] = await failures_in_kafka(relay)
    command = finding.fix.partition("run: ")[2]
    await eventually(lambda: command in caplog.text)

    coordinates = f"org.apache.kafka:kafka-tools:{KAFKA_VERSION}+org.slf4j:slf4j-simple:1.7.36"
    jars = await asyncio.to_thread(fetch_jars, f"kafka-tools-{KAFKA_VERSION}", coordinates)
    tool = [find_java(print), *JAVA_OPTIONS, "-cp", jars / "*", "org.apache.kafka.tools.TransactionsCommand"]
    await asyncio.to_thread(subprocess.run, [*tool, *shlex.split(command)[1:]], check=True)
    await relay.completions()
    await relay.assert_promises([job])


async def test_a_partition_that_has_just_lost_its_leader_is_passed_over(relay, monkeypatch):
    real_ends = hanging._ends
    place = f"{relay.name}.publisher-markers", 0

    def ends(admin, places, level, seconds):
        others = {it: end for it, end in real_ends(admin, places, level, seconds).items() if it != place}
        return others | ({place: -1} if level == IsolationLevel.READ_COMMITTED else {})

    monkeypatch.setattr(hanging, "_ends", ends)
    monkeypatch.setattr(hanging, "HANGING_SECONDS", 0)
    assert await hanging_on(relay, set())


async def test_someone_elses_open_transaction_is_reported_and_left_alone(relay, caplog):
    name, address = f"{relay.name}.completions", relay.settings.kafka.bootstrap_servers
    stranger = Producer(
        {"bootstrap.servers": address, "transactional.id": relay.name, "transaction.timeout.ms": 900_000}
    )
    await asyncio.to_thread(stranger.init_transactions)
    stranger.begin_transaction()
    stranger.produce(name, b"{}", partition=1)
    await asyncio.to_thread(stranger.flush)
    await relay.start(["publisher"])

    command = f"kafka-transactions.sh --bootstrap-server {address} abort --topic {name} --partition 1 --start-offset 0"
    await eventually(lambda: command in caplog.text)
    assert [it.fix.endswith(command) for it in await failures_in_kafka(relay)] == [True]
    place = {"topic": name, "partition": "1", "offset": "0"}
    await scrape(relay.http, until=lambda page: page.total("hanging_transaction_age_seconds", **place))

    await asyncio.to_thread(stranger.abort_transaction)
    await scrape(relay.http, until=lambda page: page.total("hanging_transaction_age_seconds") == 0)
    await relay.assert_promises([await relay.submit()])
