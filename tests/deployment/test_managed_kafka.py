"""What managed services ask of a client, on a real broker that asks the same. No such service is contacted."""

import asyncio
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from jobrelay.client import Subscriber
from jobrelay.kafka.admin import connect
from jobrelay.kafka.hanging import commit_hanging
from jobrelay.kafka.producer import AsyncProducer
from jobrelay.kafka.topic_faults import DAY_MS, read_configs
from jobrelay.kafka.topics import EVENTS, create_topics, topic, topic_faults
from jobrelay.runtime.loops import despite_outages
from jobrelay.schemas.errors import JobrelayError, SettingsError, Unavailable
from jobrelay.schemas.stats import HangingTransaction
from jobrelay.settings import KafkaSettings
from tests.support.managed_kafka import ManagedKafka
from tests.support.metrics import scrape
from tests.support.relay import Cluster, Relay
from tests.support.waiting import eventually
from tests.test_packaging import SUBSCRIBER


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    kafka = ManagedKafka(tmp_path_factory.mktemp("managed"))
    with kafka.tokens:
        kafka.start()
        yield kafka
        kafka.kill()


@pytest.fixture
async def relay(broker, cluster, tmp_path):
    await asyncio.to_thread(cluster.ensure_running)
    async with Relay(Cluster(SimpleNamespace(kafka=broker, postgres=cluster.postgres)), tmp_path) as relay:
        yield relay


def configure(relay, fields):
    relay.configure({f"kafka.{name}": value for name, value in fields.items()})


def subjects(relay, fields, count):
    with Subscriber(group="my-service", topic=f"{relay.name}.completions", **fields) as events:
        return {event.subject for _, event in zip(range(count), events, strict=False)}


def refused(fields, cause):
    with pytest.raises(SettingsError, match=cause):
        connect(KafkaSettings(**fields), 30)


async def every_client_logs_in(relay, fields):
    """A job takes librdkafka's producers and Faust's consumer. aiokafka's producer ends hanging transactions."""
    configure(relay, fields)
    kafka = relay.settings.kafka
    hanging = [HangingTransaction(topic(kafka, "transitions"), 0, 0, 0, 0)]
    subscriber = asyncio.create_task(asyncio.to_thread(subjects, relay, fields, 1))
    committing = despite_outages("The commit", lambda: commit_hanging(kafka, "another-ledger", hanging))
    await asyncio.gather(relay.start(), committing)
    job = await relay.run()
    assert (job.state, await subscriber) == ("completed", {job.job_id})


async def test_every_client_logs_in_by_oauth_with_one_token(relay, broker):
    granted = broker.tokens.granted
    await every_client_logs_in(relay, broker.by_oauth())
    assert broker.tokens.granted == granted + 1


@pytest.mark.long
async def test_a_refused_token_names_its_cause(relay, broker):
    good = broker.by_oauth()
    await asyncio.to_thread(refused, good | {"oauth_scope": "another audience"}, "refuses the token")
    await asyncio.to_thread(refused, good | {"oauth_extensions": "logicalCluster=lkc-2"}, "kafka.oauth_extensions")
    with pytest.raises(SettingsError, match="refuses the token"):
        await asyncio.to_thread(subjects, relay, good | {"oauth_scope": "another audience"}, 1)


@pytest.mark.long
async def test_a_token_in_a_file_logs_in(relay, broker, tmp_path):
    (tmp_path / "token").write_text(broker.tokens.sign("kafka") + "\n")
    fields = {name: it for name, it in broker.by_oauth().items() if "oauth" not in name or name == "oauth_extensions"}
    await every_client_logs_in(relay, fields | {"oauth_token_file": tmp_path / "token"})


@pytest.mark.long
async def test_every_client_logs_in_by_msks_iam(relay, broker, monkeypatch):
    """Only child processes load AWS's library. It finds made-up keys there, and can look nowhere else."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    relay.variables |= dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"], os.devnull)
    relay.variables |= {"AWS_EC2_METADATA_DISABLED": "true"}
    configure(relay, broker.by_iam())
    assert "Found no AWS credentials" in (await relay.command("tail", expect=1)).stderr

    relay.variables |= {"AWS_ACCESS_KEY_ID": "MADEUPKEY", "AWS_SECRET_ACCESS_KEY": "made up"}
    node = await relay.spawn()
    job = await relay.run()
    subscriber = [sys.executable, "-c", SUBSCRIBER, broker.by_iam()["bootstrap_servers"], f"{relay.name}.completions"]
    read = await asyncio.to_thread(subprocess.check_output, subscriber, env=relay.variables, text=True, timeout=120)
    assert (job.state, read) == ("completed", f"{job.job_id}\n")
    await scrape(relay.http, until=lambda page: page.total("server_up", server="kafka"))
    assert await node.terminate() == 0

    configure(relay, {"aws_region": "us-east-1"})
    assert "kafka-cluster:Connect" in (await relay.command("tail", expect=1)).stderr


@pytest.mark.long
@pytest.mark.timeout(400)
async def test_jobs_go_on_through_expiring_tokens_and_outages_of_their_server(relay, broker, monkeypatch):
    tokens, fields = broker.tokens, broker.by_oauth() | {"oauth_extensions": "logicalCluster=lkc-1"}
    monkeypatch.setattr(tokens, "lifetime_seconds", 15)
    monkeypatch.setattr(tokens, "reply", (503, {}))
    configure(relay, fields)
    await relay.start()
    jobs = [await relay.submit()]
    tokens.reply = None
    await relay.ended(jobs[0])

    seen = set()

    async def listen():
        where = {"group": "my-service", "topic": f"{relay.name}.completions"}
        with await asyncio.to_thread(Subscriber, **where, **fields) as events:
            async for event in events:
                seen.add(event.subject)

    listening = asyncio.create_task(listen())
    try:
        enough = tokens.granted + 3
        while tokens.granted < enough:
            jobs.append(await relay.run())
            await asyncio.sleep(0.5)
        await eventually(lambda: seen)

        async def kafka_is_failing():
            return (await relay.http.get("/readyz")).json()["kafka"] == "failing"

        tokens.reply = 503, {}
        await eventually(kafka_is_failing)
        await asyncio.sleep(tokens.lifetime_seconds)  # Every session has now expired.
        jobs.append(await relay.submit())
        tokens.reply = None
        await relay.assert_promises(jobs)
        await eventually(lambda: listening.done() or len(seen) == len(jobs), 90)
        assert seen == {job.job_id for job in jobs}, listening
    finally:
        listening.cancel()
        await asyncio.wait([listening])


@pytest.mark.long
@pytest.mark.parametrize(
    ("rules", "fixes"),
    [("fixed-quorum", set()), ("fixed-segments", {"segment.ms"}), ("fixed-segments.fixed-quorum", {"segment.ms"})],
)
async def test_topics_are_made_and_kept_up_without_the_settings_that_a_service_protects(relay, rules, fixes):
    for days in (30, 10):
        configure(relay, {"topic_prefix": f"{relay.name}.{rules}", "retention_days": days})
        settings = relay.settings
        assert bool(create_topics(settings)) == (days == 30)
        admin, events = connect(settings.kafka)[0], topic(settings.kafka, EVENTS)
        await eventually(lambda: read_configs(admin, [events])[events]["retention.ms"] == str(days * DAY_MS))  # noqa: B023
    await eventually(lambda: {it.fix.split()[1].partition("=")[0] for it in topic_faults(settings)} == fixes)


@pytest.mark.long
async def test_a_refusal_that_cannot_be_worked_around_names_the_setting(relay):
    for rules, setting in (("one-week", "retention_days"), ("three-replicas", "replicas")):
        configure(relay, {"topic_prefix": f"{relay.name}.{rules}"})
        with pytest.raises(JobrelayError, match=f"refuses to create topics.*Check kafka.{setting}"):
            create_topics(relay.settings)
    configure(relay, {"topic_prefix": f"{relay.name}.one-week", "retention_days": 7})
    assert topic(relay.settings.kafka, EVENTS) in create_topics(relay.settings)


@pytest.mark.long
async def test_an_event_after_an_idle_spell_gets_through_a_balancer_that_drops_idle_connections(relay, broker):
    """The balancer's 240 seconds, and our times with them, are cut to a thirtieth. The control keeps the long times."""

    async def send_twice(options):
        kafka = KafkaSettings(bootstrap_servers=address, topic_prefix=relay.name, options=options)
        producer = AsyncProducer(kafka)
        try:
            await producer.send(topic(kafka, EVENTS), b"key", b"{}")
            await asyncio.sleep(20)
            await producer.send(topic(kafka, EVENTS), b"key", b"{}")
        finally:
            await producer.close()

    scaled = {"connections.max.idle.ms": 6000, "topic.metadata.refresh.interval.ms": 2000}
    async with broker.behind_a_balancer(idle_seconds=8) as address:
        kept, control = await asyncio.gather(send_twice(scaled), send_twice({}), return_exceptions=True)
    assert kept is None and isinstance(control, Unavailable)
