"""What a run does to processes, servers, connections and the provider. Each fault mends itself before it returns."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from jobrelay.kafka.transactions import CALL_SECONDS
from jobrelay.server.roles import ROLES
from tests.chaos.proxy import is_kafka_commit, is_postgres_commit
from tests.support.waiting import eventually

PAUSE_SECONDS_MAX = 6  # Twice a lease.
ALONE = "everything"  # The target of a fault that no other runs beside.
# Roles that hand tasks straight to each other run both together and apart.
LAYOUT = (
    ("api", "receiver"),
    ("api", "receiver", "submitter"),
    ("submitter", "poller", "notifier", "sweeper"),
    ("poller", "finalizer", "notifier", "sweeper"),
    ("processor", "publisher"),
    ("processor", "finalizer", "publisher"),
)

# All the time.
PROVIDER_CHANCES = {
    "slow_create": 0.01,
    "lost_create_reply": 0.02,
    "create_5xx": 0.002,
    "create_5xx_after": 0.005,
    "create_429": 0.002,
    "read_429": 0.002,
    "read_5xx": 0.05,
    "retry_after_seconds": 0.1,
    "duplicate_webhook": 0.1,
    "missing_webhook": 0.05,
    "late_webhook": 0.05,
    "reordered_webhook": 0.1,
    "invalid_webhook": 0.005,
    "truncated_file": 0.02,
    "file_5xx": 0.02,
    "file_404": 0.02,
    "read_404": 0.05,
    "trickling_file": 0.005,
}
# For a few seconds at a time.
PROVIDER_SPELLS = (
    {"account_status": 402},
    {"outage": 503},
    {"creates_per_second": 20},
    {"stalled_file": 0.3, "hanging_cancel": 1},
    {"file_lifetime_seconds": 0.2, "range_requests": False},
    {"repeat_terminal_webhook": True, "list_delay_seconds": 2},
)


class Fault(NamedTuple):
    name: str
    target: object  # No two faults have one target at a time.
    strike: object  # Takes a random number generator.


def all_faults(relay, cluster):
    faults = [Fault("a process joins and leaves", "joiner", partial(_join_and_leave, relay))]
    for node in relay.nodes:
        faults += [
            Fault(f"SIGKILL of {','.join(node.roles)}", node, partial(_kill, node)),
            Fault(f"SIGSTOP of {','.join(node.roles)}", node, partial(_pause, node)),
        ]
    kafka_proxies = [broker.proxy for broker in cluster.brokers]
    for name, server, proxies in (
        ("Kafka", cluster.kafka, kafka_proxies),
        ("PostgreSQL", cluster.postgres, [cluster.postgres_proxy]),
        ("S3", cluster.s3, [cluster.s3_proxy]),
    ):
        faults += [
            Fault(f"hard restart of {name}", name, partial(_restart, server)),
            Fault(f"cut connections to {name}", name, partial(_cut, proxies)),
            Fault(f"delayed connections to {name}", name, partial(_delay, proxies)),
        ]
    for name, proxies, matches, timeout in (
        ("Kafka", kafka_proxies, is_kafka_commit, CALL_SECONDS),
        ("PostgreSQL", [cluster.postgres_proxy], is_postgres_commit, PAUSE_SECONDS_MAX),
    ):
        faults += [
            Fault(f"a {name} commit loses its reply", name, partial(_catch, proxies, matches, 0)),
            Fault(f"a {name} commit is held past its timeout", name, partial(_catch, proxies, matches, timeout + 2)),
        ]
    faults += [
        Fault(f"provider: {', '.join(it)}", "provider", partial(_spell, relay.sim, it)) for it in PROVIDER_SPELLS
    ]
    if len(cluster.brokers) > 1:
        faults = [fault for fault in faults if fault.name != "hard restart of Kafka"]
        for topic in (
            "provider-events",
            "completions",
            "publisher-markers",
            "__transaction_state",
            "__consumer_offsets",
        ):
            faults += [Fault(f"SIGKILL of a leader of {topic}", "Kafka", partial(_kill_leader, cluster, topic))] * 2
    return faults


class Missed(Exception):
    """The fault found nothing to strike, so it does not count."""


async def _kill(node, dice):
    node.kill()
    await asyncio.sleep(dice.uniform(0, 2))
    await node.start()


async def _pause(node, dice):
    node.pause()
    try:
        await asyncio.sleep(dice.uniform(1, PAUSE_SECONDS_MAX))
    finally:
        node.resume()


async def _join_and_leave(relay, dice):
    node = await relay.spawn(ROLES)
    await asyncio.sleep(dice.uniform(1, 4))
    assert await node.terminate() == 0, node.log.read_text()
    relay.nodes.remove(node)


async def _restart(server, dice):
    await asyncio.to_thread(server.kill)
    await asyncio.sleep(dice.uniform(0, 2))
    await asyncio.to_thread(server.start)


async def _kill_leader(cluster, topic, dice):
    async def partitions_once_in_sync():
        topics = await asyncio.to_thread(cluster.partitions)
        return all(len(it.isrs) == len(cluster.brokers) for each in topics.values() for it in each) and topics

    topics = await eventually(partitions_once_in_sync, 120)
    leader = dice.choice(next(each for name, each in topics.items() if name.endswith(topic))).leader
    await _restart(cluster.brokers[leader - 1], dice)


async def _cut(proxies, dice):
    for proxy in proxies:
        proxy.refusing = True
        proxy.cut()
    await asyncio.sleep(dice.uniform(0, 3))
    for proxy in proxies:
        proxy.refusing = False


async def _delay(proxies, dice):
    seconds = dice.uniform(0.1, 1.5)
    for proxy in proxies:
        proxy.delay_seconds = seconds
    await asyncio.sleep(dice.uniform(2, 5))
    for proxy in proxies:
        proxy.delay_seconds = 0


async def _catch(proxies, matches, hold_seconds, dice):
    traps = [asyncio.create_task(proxy.catch(matches, hold_seconds)) for proxy in proxies]
    caught, _ = await asyncio.wait(traps, timeout=hold_seconds + 20, return_when=asyncio.FIRST_COMPLETED)
    for trap in traps:
        trap.cancel()
        with suppress(asyncio.CancelledError):
            await trap
    if not caught:
        raise Missed


async def _spell(sim, changes, dice):
    before = {name: getattr(sim.faults, name) for name in changes}
    sim.faults.update(changes)
    await asyncio.sleep(dice.uniform(1, 4))
    sim.faults.update(before)
