"""Kafka, or one of its topics, is replaced by an empty one under running processes."""

import asyncio
import json

import pytest

from jobrelay.client import calls
from jobrelay.kafka.reader import plan, start_group
from jobrelay.local.kafka import LocalKafka
from jobrelay.operations.setup import prepare_servers
from tests.support.kafka_faults import delete_topic, failures_in_kafka, relay_on, replace_cluster
from tests.support.metrics import scrape
from tests.support.relay import without
from tests.support.waiting import eventually

pytestmark = pytest.mark.faults

NO_POLLS = {"timing.poll_first_with_webhooks_seconds": 600}


@pytest.fixture
async def alone(cluster, tmp_path):
    """An installation with a Kafka of its own."""
    kafka = LocalKafka(tmp_path / "kafka")
    try:
        async with relay_on(kafka, cluster, tmp_path) as relay:
            yield relay
    finally:
        kafka.kill()


async def is_drained(relay):
    return not await relay.sql("SELECT FROM outbox UNION ALL SELECT FROM waiting_completions")


async def is_halted(relay):
    return await relay.sql("SELECT FROM publisher WHERE halted IS NOT NULL")


async def audit(relay):
    await eventually(lambda: is_drained(relay))
    return json.loads((await relay.command("audit", "--json")).stdout)["summary"]


async def recover_from_the_loss(relay):
    await prepare_servers(relay.settings)
    assert (await relay.http.get("/readyz")).status_code == 503
    assert [it.fix for it in await failures_in_kafka(relay)] == ["Run `jobrelay recover`."]
    await eventually(lambda: is_halted(relay))
    outcome = json.loads((await relay.command("recover", "--json")).stdout)
    assert await failures_in_kafka(relay) == [] and (await relay.http.get("/readyz")).status_code == 200
    return outcome


async def test_on_an_empty_cluster_old_and_new_jobs_end_and_completions_can_be_sent_again(alone):
    relay = alone
    relay.configure(NO_POLLS)
    await relay.start()
    earlier = await relay.all_ended(await relay.submit_many(30))
    first_events, running = await relay.completions(30), await relay.held()
    await relay.http.post("/v1/providers/replicate/pause")
    unsent = await relay.submit()
    await eventually(lambda: is_drained(relay))

    await asyncio.to_thread(replace_cluster, relay.cluster.kafka)
    await relay.sim.finish(webhook=False)
    assert (await relay.http.get("/readyz")).json()["kafka"] != "ok"
    assert "jobrelay migrate" in (await relay.command("recover", expect=1)).stderr
    outcome = await recover_from_the_loss(relay)
    assert f"{relay.name}.provider-events" in outcome["topics_lost"] and outcome["creates_made_uncertain"] == 0

    await relay.http.post("/v1/providers/replicate/resume")
    later = await relay.all_ended([running, unsent, *await relay.submit_many(5)])
    assert {job.state for job in later} == {"completed"} and len(relay.sim.bills) == 37
    summary = await audit(relay)
    assert (summary["jobs"], list(summary["topics_lost"])) == (37, outcome["topics_lost"])

    for _ in range(2):
        assert "37 completions" in (await relay.command("replay", "--republish", "--since", "1h")).stderr
        await eventually(lambda: is_drained(relay))
        events = await relay.events()
        assert sorted(it["subject"] for it in events) == sorted(job.job_id for job in earlier + later)
    assert {it["id"]: (it["time"], it["data"]["output"]) for it in first_events}.items() <= {
        it["id"]: (it["time"], it["data"]["output"]) for it in events
    }.items()
    assert (await audit(relay))["breaches"] == 0


@pytest.mark.parametrize("stream", ["provider-events", "transitions", "completions"])
async def test_one_recreated_topic_halts_until_recover(idle_relay, stream):
    relay = idle_relay
    relay.configure(NO_POLLS)
    await relay.start()
    await relay.all_ended(await relay.submit_many(10))
    running = await relay.held()
    await eventually(lambda: is_drained(relay))

    await delete_topic(relay, stream)
    await relay.sim.finish(webhook=False)
    assert (await recover_from_the_loss(relay))["topics_lost"] == [f"{relay.name}.{stream}"]
    later = await relay.all_ended([running, *await relay.submit_many(3)])
    assert list((await audit(relay))["topics_lost"]) == [f"{relay.name}.{stream}"]
    assert len(await relay.events()) == len(later) + (0 if stream == "completions" else 10)
    assert "nothing was done" in (await relay.command("recover")).stderr


async def test_a_loss_from_before_the_ids_were_recorded_is_known_by_the_marker(relay):
    await relay.all_ended(await relay.submit_many(3))
    await eventually(lambda: is_drained(relay))
    await relay.stop_all()
    await relay.sql("DELETE FROM topics")
    for stream in ("provider-events", "transitions", "completions", "publisher-markers"):
        await delete_topic(relay, stream)
    await prepare_servers(relay.settings)
    await relay.command("recover")
    await relay.start()
    assert (await relay.run()).state == "completed"
    assert f"{relay.name}.completions" in (await audit(relay))["topics_lost"]


async def test_an_empty_database_is_rebuilt_from_the_topics_and_no_loss_is_recorded(relay):
    jobs = await relay.assert_promises(await relay.submit_many(3))
    await relay.stop_all()
    await relay.sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    await prepare_servers(relay.settings)
    outcome = json.loads((await relay.command("recover", "--json")).stdout)
    assert (outcome["jobs_imported"], outcome["topics_lost"]) == (3, [])
    await relay.call_as("default", "operator")
    await relay.start()
    await relay.assert_promises([*jobs, await relay.submit()])


@pytest.mark.long
async def test_the_events_of_groups_are_published_again_once(relay):
    async def end_group(name):
        await relay.run(group=name)
        await relay.client.send(calls.close_group(name))
        await eventually(lambda: relay.sql("SELECT FROM groups WHERE name = %s AND ended_at IS NOT NULL", name))
        await eventually(lambda: is_drained(relay))
        return (await relay.events("groups"))[0]

    lost = await end_group("lost")
    await delete_topic(relay, "groups")
    await recover_from_the_loss(relay)
    kept = await end_group("kept")

    for runs_at_once in (2, 1):
        await asyncio.gather(*(relay.command("replay", "--republish", "--since", "1h") for _ in range(runs_at_once)))
        await eventually(lambda: is_drained(relay))
        assert sorted(await relay.events("groups"), key=lambda it: it["subject"]) == [kept, lost]


async def test_offsets_that_a_frozen_processor_commits_late_count_for_nothing(idle_relay):
    relay = idle_relay
    relay.configure(NO_POLLS)
    await relay.start(without("processor"))
    processor = await relay.start(["processor"])
    await relay.all_ended(await relay.submit_many(3))
    await processor.stop()
    await delete_topic(relay, "provider-events")
    await recover_from_the_loss(relay)

    kafka, name = relay.settings.kafka, f"{relay.name}.provider-events"
    jobs = await relay.submit_many(5)
    await scrape(relay.http, until=lambda page: (page.total("consumer_lag_records") or 0) >= 5)
    stale = await asyncio.to_thread(plan, kafka, [name])
    await asyncio.to_thread(start_group, kafka, f"{relay.name}.processor", stale)
    await relay.start(["processor"])
    assert {job.state for job in await relay.all_ended(jobs)} == {"completed"} and relay.calls("read") == []
    await scrape(relay.http, until=lambda page: page.total("consumer_lag_records") == 0)


@pytest.mark.parametrize("options", [[], ["--since", "1h", "--partition", "0"], ["--since", "1h", "--apply"]])
async def test_republish_takes_only_times_and_owners(tenant, options):
    assert "--republish" in (await tenant.command("replay", "--republish", *options, expect=2)).stderr
