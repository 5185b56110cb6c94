"""A tenant's own completions topic takes no events, and nobody else's wait for it."""

import asyncio

import pytest
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource

from jobrelay.client import calls
from jobrelay.kafka.hanging import commit_hanging
from jobrelay.kafka.reader import read_topics
from jobrelay.ledger import outbox
from jobrelay.operations.setup import open_database, prepare_servers
from jobrelay.schemas.stats import HangingTransaction
from tests.support.kafka_faults import admin_of, delete_topic, failures_in_kafka, relay_on
from tests.support.metrics import scrape
from tests.support.relay import MODEL
from tests.support.secure_kafka import SecureKafka, documented_acls
from tests.support.waiting import eventually
from tests.system.test_recover import dump, restore

pytestmark = pytest.mark.faults


async def give_alice_a_topic(relay, name=None):
    relay.configure({"tenants.alice.completions_topic": name or f"{relay.name}.alice", "kafka.partitions": 1})
    await prepare_servers(relay.settings)
    return relay.client_with(await relay.new_key("alice"))


async def run_for(relay, client, count):
    return [(await relay.run(client=client)).job_id for _ in range(count)]


async def waiting(relay):
    return sorted(job_id for (job_id,) in await relay.sql("SELECT job_id FROM waiting_completions"))


async def others_go_on_while(relay, hers):
    """Another tenant's job is announced, and exactly these completions wait."""
    before = len(await relay.events())
    other = await relay.run()
    assert other.job_id in [it["subject"] for it in await relay.completions(before + 1)]
    assert await waiting(relay) == hers


async def delivered(relay):
    async def is_drained():
        return not await relay.sql("SELECT FROM outbox UNION ALL SELECT FROM waiting_completions")

    await eventually(is_drained)
    return await relay.events("alice")


async def test_completions_for_a_deleted_topic_wait_and_then_arrive_once_in_order(idle_relay, monkeypatch):
    relay = idle_relay
    monkeypatch.setattr("jobrelay.ledger.waiting.RELEASED_MAX", 2)
    alice = await give_alice_a_topic(relay)
    await relay.start()
    await run_for(relay, alice, 1)
    await delivered(relay)

    await delete_topic(relay, "alice")
    hers = await run_for(relay, alice, 6)
    await others_go_on_while(relay, hers)
    page = await scrape(relay.http, until=lambda it: it.total("waiting_completions", topic=f"{relay.name}.alice") == 6)
    assert page.total("waiting_completions_age_seconds") > 0
    assert f"{relay.name}.alice: it is missing" in (await failures_in_kafka(relay))[0].detail
    assert (await relay.command("audit", expect=1)).stdout.count("P6") == 1
    await relay.client.send(calls.erase_job(hers[0]))

    await relay.restart()
    assert (await relay.http.get("/readyz")).status_code == 200
    await others_go_on_while(relay, hers)
    await relay.command("migrate")
    hers += await run_for(relay, alice, 3)
    events = await delivered(relay)
    assert [it["subject"] for it in events] == hers
    assert [bool(it["data"]["output"]) for it in events] == [False] + [True] * 8
    assert f"{relay.name}.alice at " in (await relay.command("audit")).stdout


async def test_completions_for_a_routes_missing_topic_follow_its_setting_to_another(idle_relay):
    relay = idle_relay
    route = f'[routes.paint]\ntargets = [{{ provider = "replicate", model = "{MODEL}" }}]\ncompletions_topic = '
    relay.use_file(f'{route}"{relay.name}.misspelled"')
    await relay.start()
    job = await relay.ended(await relay.client.submit_to_route("paint", {"prompt": "a fox"}, key="fox"))
    await others_go_on_while(relay, [job.job_id])

    relay.use_file(f'{route}"{relay.name}.alice"')
    await prepare_servers(relay.settings)
    await relay.restart()
    assert [it["subject"] for it in await delivered(relay)] == [job.job_id]


async def test_a_topic_that_refuses_large_records_stops_only_its_own(idle_relay, monkeypatch):
    relay = idle_relay
    monkeypatch.setattr("jobrelay.streams.publisher.REFUSED_SECONDS", 2)
    alice, admin = await give_alice_a_topic(relay), admin_of(relay)

    async def limit(size):
        entry = ConfigEntry("max.message.bytes", str(size), incremental_operation=AlterConfigOpType.SET)
        change = ConfigResource("topic", f"{relay.name}.alice", incremental_configs=[entry])
        await asyncio.wrap_future(admin.incremental_alter_configs([change])[change])

    await limit(200)
    await relay.start()
    hers = await run_for(relay, alice, 3)
    await relay.run()
    await relay.completions()
    assert await relay.records("alice") == []
    await limit(2_000_000)
    assert [it["subject"] for it in await delivered(relay)] == hers
    await relay.command("audit")


async def test_a_restored_ledger_neither_loses_nor_repeats_completions_that_waited(idle_relay):
    relay = idle_relay
    alice = await give_alice_a_topic(relay)
    await delete_topic(relay, "alice")
    await relay.start()
    hers = await run_for(relay, alice, 2)
    await others_go_on_while(relay, hers)
    backup = await dump(relay)
    hers += await run_for(relay, alice, 2)
    await others_go_on_while(relay, hers)

    # The backup knows of two that wait, and Kafka has none of the four.
    await restore(relay, backup)
    await relay.command("migrate")
    await relay.start()
    await eventually(lambda: relay.sql("SELECT FROM publisher WHERE recovered_at IS NOT NULL"))
    assert [it["subject"] for it in await delivered(relay)] == hers

    # Now Kafka has all four.
    await restore(relay, backup)
    await relay.start()
    await eventually(lambda: relay.sql("SELECT FROM publisher WHERE recovered_at IS NOT NULL"))
    assert [it["subject"] for it in await delivered(relay)] == hers
    await relay.command("audit")


async def test_a_publisher_that_takes_the_lease_back_has_a_new_name(idle_relay):
    """Its old writer may not change a sealed batch, which the holder in between may have committed."""
    async with open_database(idle_relay.settings) as database:
        assert await outbox.hold_lease(database, "a0", "a1", 0) == "a1"
        assert await outbox.hold_lease(database, "a1", "a2", 0) == "a1"
        assert await outbox.hold_lease(database, "b0", "b1", 0) == "b1"
        assert await outbox.hold_lease(database, "a1", "a2", 60) == "a2"
        assert await outbox.hold_lease(database, "b1", "b2", 60) is None


async def test_completions_for_a_forbidden_topic_wait_until_it_is_allowed(cluster, tmp_path):
    kafka = SecureKafka(tmp_path / "kafka")
    try:
        async with relay_on(kafka, cluster, tmp_path) as relay:
            alice = await give_alice_a_topic(relay, "alice")

            async def allow(*operations):
                rows = [*documented_acls("jobrelay"), ("Topic", "literal", "alice", operations)]
                await kafka.allow_only(rows, relay.name)

            await allow("Read", "Write", "DescribeConfigs")
            relay.configure({f"kafka.{name}": value for name, value in kafka.by_password().items()})
            await relay.start()
            published, hers = await run_for(relay, alice, 1), []
            await eventually(lambda: subjects(relay))
            for operations in (["Read"], []):
                await allow(*operations)
                hers += await run_for(relay, alice, 2)
                await others_go_on_while(relay, hers)
            await allow("Read", "Write", "DescribeConfigs")
            await eventually(lambda: has_count(relay, 5))
            assert await subjects(relay) == published + hers

            # Clearing a transaction uses another client, which must log in too.
            await commit_hanging(relay.settings.kafka, "other", [HangingTransaction("alice", 0, 0, 0, 0)])
    finally:
        kafka.kill()


async def subjects(relay):
    return await asyncio.to_thread(lambda: [it.key().decode() for it in read_topics(relay.settings.kafka, ["alice"])])


async def has_count(relay, count):
    return len(await subjects(relay)) >= count
