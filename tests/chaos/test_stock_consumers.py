"""Java's and JavaScript's own Kafka clients, set as the guide says, read while the publisher is being killed."""

import asyncio
import json
import random
import signal
import subprocess
from contextlib import ExitStack, contextmanager

import pytest

from jobrelay.local.fetch import fetch_jars
from jobrelay.local.kafka import COORDINATES, KAFKA_VERSION
from jobrelay.local.programs import find_java
from jobrelay.local.server import report_nothing
from tests.support.javascript import node_environment
from tests.support.nodes import tampered
from tests.support.pages import ROOT
from tests.support.relay import without
from tests.support.waiting import eventually

pytestmark = pytest.mark.long

TEXT = {"shape": "text"}
# A kill during a publish leaves an aborted transaction, and one after it leaves a batch that must not be sent again.
MOMENTS = ["during", "after", "during", "during", "random", "before", "random", "random"] * 2


@contextmanager
def consumer(command, variables, log):
    """Yields a function that gives the jobs whose events it has printed."""
    with log.open("w") as output, log.with_suffix(".errors").open("w") as errors:
        child = subprocess.Popen(command, stdout=output, stderr=errors, env=variables)

    def printed():
        assert child.poll() is None, log.with_suffix(".errors").read_text()[-2000:]
        lines = log.read_text().split("\n")[:-1]
        return sorted(json.loads(line)["subject"] for line in lines if line.startswith('{"specversion"'))

    try:
        yield printed
    finally:
        child.kill()
        child.wait()


@pytest.mark.timeout(900)
async def test_stock_consumers_see_each_end_once_while_the_publisher_is_killed(idle_relay):
    relay, dice = idle_relay, random.Random(7)
    variables = await asyncio.to_thread(node_environment, "kafkajs@2.2.4")
    jars = await asyncio.to_thread(fetch_jars, f"kafka-{KAFKA_VERSION}", COORDINATES)
    java = [await asyncio.to_thread(find_java, report_nothing), "-XX:TieredStopAtLevel=1", "-cp", jars / "*"]
    example, careless = ROOT / "examples/KafkaSubscriber.java", relay.folder / "KafkaSubscriber.java"
    careless.write_text(
        example.read_text().replace("read_committed", "read_uncommitted").replace("example", "careless")
    )
    commands = {
        "java": [*java, example],
        "javascript": ["node", ROOT / "examples/kafkajs_subscriber.cjs"],
        "careless": [*java, careless],
    }
    relay.configure({"timing.lease_seconds": 2})
    await relay.start(without("publisher"))
    first = await relay.spawn(["publisher"])
    jobs = await relay.all_ended([await relay.submit(TEXT)])
    place = [relay.settings.kafka.bootstrap_servers, f"{relay.name}.completions"]

    with ExitStack() as stack:
        seen = {
            name: stack.enter_context(consumer([*command, *place], variables, relay.folder / f"{name}.log"))
            for name, command in commands.items()
        }
        await eventually(lambda: all(printed() for printed in seen.values()), 180)
        first.kill()
        for moment in MOMENTS:
            victim = await relay.spawn(["publisher"], command=tampered(f"kill {moment} publish" * (moment != "random")))
            before = len(seen["java"]())
            while victim.running:
                jobs += await relay.submit_many(5, TEXT)
                await victim.exit_within(dice.uniform(0, 1))
                if moment == "random" and len(seen["java"]()) > before:
                    victim.kill()
            assert victim.child.returncode == -signal.SIGKILL, victim.log.read_text()

        await relay.start(["publisher"])
        jobs += await relay.submit_many(10, TEXT)
        ended = sorted(job.job_id for job in await relay.assert_promises(jobs))
        await eventually(lambda: all(set(printed()) >= set(ended) for printed in seen.values()), 120)
        print({name: len(printed()) for name, printed in seen.items()})
        assert len(ended) == len(relay.sim.bills) and seen["java"]() == seen["javascript"]() == ended
        assert len(seen["careless"]()) > len(ended)
