"""Each runbook's commands, run as they are printed, after the event that it is for."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from jobrelay.client import calls
from jobrelay.local.kafka import LocalKafka
from jobrelay.local.postgres import LocalPostgres
from tests.chaos.proxy import Proxy
from tests.support import replica
from tests.support.kafka_faults import delete_topic, relay_on, replace_cluster
from tests.support.relay import Cluster, Relay, without
from tests.support.waiting import eventually
from tests.system.test_guides import run

pytestmark = pytest.mark.faults


def follow(relay, heading, **variables):
    return run(relay, f"troubleshooting#{heading}", **variables)


async def failed_checks(relay):
    lines = (await relay.command("doctor", "--json", expect=None)).stdout.splitlines()
    return {it["check"] for it in map(json.loads, lines) if it["status"] == "failed"}


@pytest.fixture
async def with_own_postgres(cluster, tmp_path):
    postgres = LocalPostgres(tmp_path / "postgres")
    await asyncio.gather(asyncio.to_thread(postgres.start), asyncio.to_thread(cluster.ensure_running))
    try:
        async with Relay(Cluster(SimpleNamespace(kafka=cluster.kafka, postgres=postgres)), tmp_path) as relay:
            yield relay
    finally:
        postgres.kill()


async def test_postgresql_failed_over(with_own_postgres):
    relay = with_own_postgres
    await relay.start(without("publisher"))
    publisher = await relay.start(["publisher"])
    await relay.run()
    await relay.completions()
    await publisher.stop()
    await asyncio.to_thread(replica.take_replica, relay.cluster.postgres)
    lost = (await relay.held()).provider_job_id
    await asyncio.to_thread(replica.fail_over, relay.cluster.postgres)
    await relay.start(["publisher"])
    await relay.sim.finish()
    await eventually(lambda: relay.sql("SELECT FROM unmatched_events"))

    assert lost in await follow(relay, "postgresql-failed-over", PREDICTION=lost)
    jobs = await relay.assert_promises([job async for job in relay.client.each(calls.jobs())])
    assert [job.state for job in jobs] == ["completed"] * 2


async def test_the_primary_is_read_only(with_own_postgres):
    relay = with_own_postgres
    await relay.start()
    job = await relay.held()

    async def set_read_only(value):
        await relay.sql(f"ALTER SYSTEM SET default_transaction_read_only = {value}")
        await relay.sql("SELECT pg_reload_conf()")

    await set_read_only("on")
    await relay.sim.finish()
    assert "database" in await failed_checks(relay)
    await set_read_only("off")
    await follow(relay, "the-primary-is-read-only")
    await relay.assert_promises([job])


async def test_kafka_was_replaced(cluster, tmp_path):
    kafka = LocalKafka(tmp_path / "kafka")
    try:
        async with relay_on(kafka, cluster, tmp_path) as relay:
            await relay.start()
            before = await relay.run()
            await relay.completions()
            await asyncio.to_thread(replace_cluster, kafka)
            assert "topics" in await failed_checks(relay)
            await follow(relay, "kafka-was-replaced")
            after = await relay.run()
            assert {it["subject"] for it in await relay.completions(2)} == {before.job_id, after.job_id}
    finally:
        kafka.kill()


async def test_subscribers_are_blocked(idle_relay):
    relay = idle_relay
    relay.configure({"tenants.alice.completions_topic": f"{relay.name}.alice"})
    await relay.command("migrate")
    await relay.start()
    alice = relay.client_with(await relay.new_key("alice"))
    jobs = [await relay.run(client=alice)]
    await eventually(lambda: relay.events("alice"))
    await delete_topic(relay, "alice")
    jobs.append(await relay.run(client=alice))
    await eventually(lambda: relay.sql("SELECT FROM waiting_completions"))
    assert "topics" in await failed_checks(relay)

    async def has_both():
        return sorted(it["subject"] for it in await relay.events("alice")) == sorted(job.job_id for job in jobs)

    await follow(relay, "subscribers-are-blocked")
    await eventually(has_both)


async def test_a_provider_is_down(relay):
    relay.sim.faults.outage = 503
    jobs = await relay.submit_many(10)

    async def is_held():
        return (await relay.client.send(calls.providers())).items[0].status == "held"

    await eventually(is_held)
    assert "held" in await follow(relay, "a-provider-is-down")
    assert "provider replicate" in await failed_checks(relay)
    relay.sim.faults.outage = None
    async with relay.later_jobs():
        assert {job.state for job in await relay.all_ended(jobs)} == {"completed"}
    assert await relay.reviews() == []


async def test_a_process_is_cut_off(idle_relay):
    relay, direct = idle_relay, idle_relay.database_url
    port = relay.cluster.postgres.port
    await relay.start(without("submitter", "finalizer"))
    async with Proxy(lambda: [port]) as proxy:
        relay.configure({"database.url": direct.replace(f":{port}/", f":{proxy.port}/")})
        cut_off = await relay.spawn(["submitter", "finalizer"])
        relay.configure({"database.url": direct})
        jobs = [await relay.held()]
        with proxy.partitioning(lambda _: True):
            await relay.sim.finish()
            jobs += await relay.submit_many(5)
            await relay.start(["submitter", "finalizer"])
            assert (await relay.http.get(f"{cut_off.url}/readyz", timeout=30)).status_code == 503
            await relay.all_ended(jobs)
        await follow(relay, "a-process-is-cut-off")
        await relay.assert_promises(jobs)


async def test_the_store_is_down(relay):
    folder = relay.folder / "store"
    folder.rename(relay.folder / "away")
    folder.touch()
    paid = await relay.when(await relay.submit(), lambda it: it.waiting.on == "files")
    assert "storage" in await failed_checks(relay)
    await follow(relay, "the-store-is-down")
    unpaid = await relay.submit()
    assert unpaid.provider_job_id is None

    folder.unlink()
    (relay.folder / "away").rename(folder)
    await follow(relay, "the-store-is-down/2")
    assert {job.state for job in await relay.assert_promises([paid, unpaid])} == {"completed"}
