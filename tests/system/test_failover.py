"""PostgreSQL is replaced or restarted under running processes."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from jobrelay.client import ApiError, AsyncClient, calls
from jobrelay.ledger import pipeline
from jobrelay.ledger.statements import SQL
from jobrelay.local.ports import free_port
from jobrelay.local.postgres import LocalPostgres
from tests.support import replica
from tests.support.metrics import scrape
from tests.support.pgbouncer import LocalPgBouncer
from tests.support.relay import MODEL, Cluster, Relay, without
from tests.support.waiting import each_at_once, eventually

pytestmark = pytest.mark.faults


@pytest.fixture
def postgres(tmp_path):
    server = LocalPostgres(tmp_path / "postgres")
    server.start()
    yield server
    server.kill()


@pytest.fixture
def pooler(postgres, tmp_path):
    server = LocalPgBouncer(tmp_path / "pooler", postgres)
    yield server
    server.kill()


@pytest.fixture
async def idle(cluster, postgres, tmp_path):
    """An installation with a PostgreSQL of its own."""
    await asyncio.to_thread(cluster.ensure_running)
    async with Relay(Cluster(SimpleNamespace(kafka=cluster.kafka, postgres=postgres)), tmp_path) as relay:
        relay.configure({"timing.poll_first_with_webhooks_seconds": 1})
        yield relay


def request(relay, number, client=None, **script):
    job_input = {"n": number, "sim": {"file_bytes": 1000, **script}}
    return (client or relay.client).submit("replicate", MODEL, job_input, key=f"k{number}")


async def refusal_of_a_create(relay):
    async with AsyncClient(relay.url, relay.api_key, retry_seconds=0) as impatient:
        with pytest.raises(ApiError) as refusal:
            await request(relay, "refused", impatient)
    return refusal.value


@pytest.mark.parametrize("way", ["directly", "behind PgBouncer"])
async def test_after_a_failover_to_a_lagging_replica_each_key_returns_its_first_job(idle, postgres, way, pooler):
    relay = idle
    if way == "behind PgBouncer":
        await asyncio.to_thread(pooler.start)
        relay.configure({"database.url": pooler.in_front_of(relay.database_url)})
    await relay.start()
    before, running = await relay.ended(await request(relay, "before")), await relay.held()
    await asyncio.to_thread(replica.take_replica, postgres)
    jobs = await relay.all_ended(await each_at_once(lambda it: request(relay, it), range(40)))
    await relay.completions(41)

    await asyncio.to_thread(replica.fail_over, postgres)
    patient = AsyncClient(relay.url, relay.api_key, retry_seconds=60)
    async with patient:
        again, read = await asyncio.gather(
            each_at_once(lambda it: request(relay, it, patient), range(40)), patient.get(jobs[0].job_id)
        )
    assert (again, read) == (jobs, jobs[0])

    await relay.sim.finish()
    await relay.assert_promises([before, running, *jobs, await request(relay, "after")])
    assert len(relay.sim.bills) == 43 and await relay.reviews() == []
    await relay.command("audit", "--deep")


async def test_without_the_check_the_same_failover_pays_twice(idle, postgres, monkeypatch):
    """This shows that the test above can fail."""
    relay, check, is_current = idle, f"checked_on = {SQL['this_server']}", SQL["ledger_is_current"]
    monkeypatch.setitem(SQL, "set_up_transaction", SQL["set_up_transaction"].replace(check, "'' = ''"))
    for name, text in SQL.copy().items():
        monkeypatch.setitem(SQL, name, text.replace(is_current, "true"))
    monkeypatch.setattr("jobrelay.ledger.pipeline._numbered", pipeline._numbered.__wrapped__)
    await relay.start(without("publisher"))
    publisher = await relay.start(["publisher"])
    await asyncio.to_thread(replica.take_replica, postgres)
    first = await relay.ended(await request(relay, 1))
    await relay.completions()
    await publisher.stop()

    await asyncio.to_thread(replica.fail_over, postgres)
    second = await relay.ended(await request(relay, 1))
    assert "billed 2 times" in (await relay.breaches([second], settle_seconds=0))["P1"][0]

    # Recovery then keeps both jobs, gives the key to the first, and says so.
    monkeypatch.undo()
    await relay.restart()
    assert (await relay.review("duplicate")).job_id == second.job_id
    assert (await request(relay, 1)).job_id == first.job_id and (await relay.client.get(second.job_id)).output
    assert second.job_id in (await relay.command("audit", expect=1)).stdout


async def test_a_send_that_the_replica_missed_is_not_repeated_although_the_marker_fits(idle, postgres):
    relay = idle
    await relay.start(without("publisher", "submitter"))
    publisher, job = await relay.start(["publisher"]), await request(relay, 1)
    await eventually(lambda: relay.records("transitions"))
    await publisher.stop()
    await asyncio.to_thread(replica.take_replica, postgres)
    await relay.start(["submitter"])
    await relay.ended(job)

    await asyncio.to_thread(replica.fail_over, postgres)
    await relay.start(["publisher"])
    assert (await relay.assert_promises([job]))[0].state == "completed" and len(relay.sim.bills) == 1


async def test_a_job_that_reached_neither_replica_nor_log_is_found_and_reported(idle, postgres):
    relay = idle
    await relay.start(without("publisher"))
    publisher = await relay.start(["publisher"])
    await relay.run()
    await relay.completions()
    await publisher.stop()
    await asyncio.to_thread(replica.take_replica, postgres)
    by_webhook = await relay.run()
    relay.sim.faults.missing_webhook = 1
    by_list = await relay.when(await request(relay, 2, hold=True), lambda it: it.provider_job_id)
    await relay.foreign_prediction()

    await asyncio.to_thread(replica.fail_over, postgres)
    await relay.start(["publisher"])
    lost = {by_webhook.provider_job_id, by_list.provider_job_id}

    async def all_are_listed():
        return {it.provider_job_id async for it in relay.client.each(calls.unmatched_events())} == lost

    await eventually(all_are_listed)
    assert (await scrape(relay.http, until=lambda page: page.total("lost_jobs"))).total("lost_jobs") == 2
    report = (await relay.command("audit", expect=1)).stdout
    assert all(f"{it}, which we sent and a failover lost" in report for it in lost)


async def test_the_cost_of_a_recovery_follows_the_gap(idle, postgres, monkeypatch):
    relay = idle
    monkeypatch.setattr("jobrelay.streams.publisher.SAVE_OFFSETS_SECONDS", 0.2)
    await relay.start()
    await relay.all_ended(await relay.submit_many(100))
    await relay.completions(100)
    logged = len(await relay.records("provider-events"))  # A slow run adds polls to the webhooks.
    await relay.sql("UPDATE publisher SET log_offsets = NULL")

    async def offsets_are_current():
        await relay.run()
        [(offsets,)] = await relay.sql("SELECT log_offsets FROM publisher")
        return offsets and sum(offsets["provider-events"].values()) >= logged

    await eventually(offsets_are_current)
    await asyncio.to_thread(replica.take_replica, postgres)
    await relay.all_ended(await relay.submit_many(3))
    await relay.published()
    await relay.stop_all()

    await asyncio.to_thread(replica.fail_over, postgres)
    outcome = json.loads((await relay.command("recover", "--json")).stdout)
    assert outcome["jobs_imported"] == 3 and outcome["records_read"] < 150 < len(await relay.records("transitions"))


async def test_a_restart_doubts_no_job_and_refuses_creates_only_until_kafka_answers(idle, postgres, cluster):
    relay = idle
    await relay.start()
    await relay.client.send(calls.steer_provider("replicate", "pause"))
    waiting = await request(relay, 1)
    await asyncio.to_thread(cluster.kafka.stop)
    postgres.kill()
    await asyncio.to_thread(postgres.start)

    assert (await relay.client.get(waiting.job_id)).waiting.on == "provider_account"

    async def names_the_check():
        """A connection from before the restart fails with another message."""
        refusal = await refusal_of_a_create(relay)
        assert refusal.status == 503
        return "being checked against Kafka" in str(refusal)

    await eventually(names_the_check)

    await asyncio.to_thread(cluster.ensure_running)
    async with AsyncClient(relay.url, relay.api_key, retry_seconds=90) as patient:
        later = await request(relay, 2, patient)
    await relay.client.send(calls.steer_provider("replicate", "resume"))
    assert [job.attempt for job in await relay.assert_promises([waiting, later])] == [1, 1]


async def test_connections_to_a_demoted_primary_are_dropped_for_the_next_host(idle, postgres):
    relay = idle
    dead, port = free_port(), f"127.0.0.1:{postgres.port}"
    relay.configure({"database.url": relay.database_url.replace(port, f"127.0.0.1:{dead},{port}")})
    await relay.sql(f"ALTER DATABASE {relay.name} SET default_transaction_isolation = 'serializable'")
    await relay.start()
    first = await relay.all_ended(await relay.submit_many(30))
    ours = "SELECT pid FROM pg_stat_activity WHERE application_name = 'jobrelay'"
    before = set(await relay.sql(ours))

    async def set_read_only(value):
        await relay.sql(f"ALTER SYSTEM SET default_transaction_read_only = {value}")
        await relay.sql("SELECT pg_reload_conf()")

    async def all_are_dropped():
        return not before & set(await relay.sql(ours))

    await set_read_only("on")
    await eventually(all_are_dropped)
    assert (await relay.http.get("/readyz")).status_code == (await refusal_of_a_create(relay)).status == 503
    await set_read_only("off")
    await relay.assert_promises([*first, await relay.submit()])
