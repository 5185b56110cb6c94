"""Two known ways to double an event, each by itself. `test_exact_kills` and `test_chaos` meet them in small."""

import asyncio
import random

import pytest

from jobrelay.kafka.transactions import CALL_SECONDS
from tests.chaos.proxy import is_kafka_commit
from tests.chaos.servers import ChaosCluster
from tests.support.relay import Relay, without
from tests.support.waiting import eventually

pytestmark = pytest.mark.long


@pytest.mark.timeout(1800)
async def test_the_processor_and_publisher_are_killed_at_random_moments(idle_relay, kills=100):
    relay, dice, jobs = idle_relay, random.Random(36), []
    relay.configure({"timing.lease_seconds": 1})
    await relay.start(without("processor", "publisher"))
    for _ in range(kills):
        victim = await relay.spawn(["processor", "publisher"])
        jobs.append(await relay.submit({"file_bytes": 2000}))
        await relay.ended(jobs[-1])  # So it is at work.
        jobs += await relay.submit_many(20, {"file_bytes": 2000})
        await asyncio.sleep(dice.uniform(0, 0.2))
        victim.kill()

    await relay.start(["processor", "publisher"])
    assert {job.state for job in await relay.assert_promises(jobs)} == {"completed"}


async def test_a_commit_that_lands_after_its_timeout_doubles_and_tears_nothing(tmp_path):
    async with ChaosCluster(tmp_path, 1) as cluster, Relay(cluster, tmp_path) as relay:
        [broker] = cluster.brokers
        await relay.start(without("publisher"))
        direct = dict(relay.variables)
        relay.configure({"kafka.bootstrap_servers": f"127.0.0.1:{broker.proxy.port}"})
        await relay.spawn(["publisher"])
        relay.variables = direct
        jobs = [await relay.run()]
        await relay.completions()

        held = asyncio.create_task(broker.proxy.catch(is_kafka_commit, CALL_SECONDS + 3))

        async def is_delivered():
            # A steady load, so that the late commit finds later transactions to land on.
            jobs.append(await relay.run())
            return held.done()

        await eventually(is_delivered, 90)
        jobs += await relay.submit_many(20)
        assert {job.state for job in await relay.assert_promises(jobs)} == {"completed"}
