import asyncio

import pytest

from jobrelay.schemas.errors import JobrelayError
from tests.support.nodes import INSTALLED
from tests.support.waiting import eventually


@pytest.mark.faults
async def test_with_postgresql_stopped_webhooks_get_2xx_and_are_applied_later(idle_relay):
    relay = idle_relay
    relay.configure({"timing.poll_first_with_webhooks_seconds": 600})
    node = await relay.spawn()
    jobs = [await relay.held() for _ in range(10)]

    await asyncio.to_thread(relay.cluster.postgres.stop)
    await relay.sim.finish()
    assert [delivery[2] for delivery in relay.sim.deliveries if delivery[1] == "succeeded"] == [200] * 10
    refused, ready = await asyncio.gather(relay.http.get("/v1/jobs"), relay.http.get("/readyz"))
    assert (refused.status_code, refused.headers["retry-after"], ready.json()["database"]) == (503, "2", "failing")
    assert "PostgreSQL" in refused.json()["detail"]

    # A process that starts during the outage takes webhooks too, and the events outlive the first one.
    node.kill()
    await node.start()
    assert await relay.sim.send_webhook(jobs[0].provider_job_id) == 200
    await asyncio.to_thread(relay.cluster.postgres.start)
    assert {job.state for job in await relay.assert_promises(jobs)} == {"completed"}
    assert relay.calls("read") == []


@pytest.mark.faults
async def test_with_kafka_stopped_webhooks_get_503_and_polling_recovers(idle_relay):
    relay = idle_relay
    relay.configure({"timing.poll_first_with_webhooks_seconds": 1, "timing.poll_interval_seconds_max": 1})
    node = await relay.spawn()
    jobs = [await relay.held() for _ in range(5)]

    await asyncio.to_thread(relay.cluster.kafka.stop)
    await relay.sim.finish(webhook=False)
    answers = await asyncio.gather(*(relay.sim.send_webhook(job.provider_job_id) for job in jobs))
    assert answers == [503] * 5
    jobs.append(await relay.submit())

    await asyncio.to_thread(relay.cluster.kafka.start)
    assert {job.state for job in await relay.assert_promises(jobs)} == {"completed"}
    assert node.running and len(node.log.read_text().splitlines()) < 60


async def test_a_process_refuses_to_start_before_migrate(idle_relay):
    relay = idle_relay
    relay.configure({"kafka.topic_prefix": "never-migrated"})
    with pytest.raises(JobrelayError, match=r"lacks the topics.*jobrelay migrate"):
        await relay.start()
    relay.configure({"kafka.topic_prefix": relay.name})
    await relay.sql("INSERT INTO migrations (number, name) VALUES (9999, 'from the future')")
    with pytest.raises(JobrelayError, match="newer than this release"):
        await relay.start()


async def test_sigterm_finishes_a_create_in_flight_and_exits_cleanly(idle_relay):
    relay = idle_relay
    relay.sim.faults.update({"slow_create": 1, "slow_seconds": 2, "missing_webhook": 1})
    node = await relay.spawn(command=INSTALLED)
    await relay.submit()
    await eventually(lambda: relay.sim.bills)

    assert await node.terminate() == 0
    assert await relay.sql("SELECT state, resource_id FROM operations") == [("accepted", relay.sim.bills[0][0])]
    assert "Traceback" not in node.log.read_text()
