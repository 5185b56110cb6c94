"""Faults in which a server is lost, demoted or cut off, under running processes."""

import asyncio
import pickle
import time
from contextlib import ExitStack, suppress
from functools import partial

import psutil
from confluent_kafka import Producer

from jobrelay.kafka.reader import read_topics
from jobrelay.kafka.topics import COMPLETIONS, EVENTS, GROUPS, TRANSITIONS, topic
from jobrelay.kafka.transactions import transactional_id
from jobrelay.ledger.statements import SQL
from tests.chaos.faults import ALONE, PAUSE_SECONDS_MAX, Fault
from tests.support import replica
from tests.support.kafka_faults import replace_cluster
from tests.support.waiting import eventually


def loss_faults(relay, cluster, application, lost_logs):
    """`lost_logs` gains the records of each Kafka cluster that is thrown away, for the checker."""
    faults = [
        Fault("a replica that lags is promoted", ALONE, partial(_promote, relay, cluster, application)),
        Fault("PostgreSQL turns read-only", "PostgreSQL", partial(_read_only, relay)),
    ]
    for name, proxies in (
        ("Kafka", [broker.proxy for broker in cluster.brokers]),
        ("PostgreSQL", [cluster.postgres_proxy]),
        ("S3", [cluster.s3_proxy]),
    ):
        faults.append(Fault(f"a partition between one process and {name}", name, partial(_partition, relay, proxies)))
    if len(cluster.brokers) == 1:
        faults.append(Fault("Kafka is replaced by an empty one", ALONE, partial(_replace, relay, cluster, lost_logs)))
    return faults


async def _promote(relay, cluster, application, dice):
    """The replica lacks seconds of jobs. Only new creates pause before the kill, until the log has them all.

    A job that reached neither replica nor log may be paid again, which `test_failover.py` covers.
    """
    await asyncio.to_thread(replica.take_replica, cluster.postgres)
    await asyncio.sleep(dice.uniform(1, 3))
    async with application.no_creates():
        [(newest,)] = await relay.sql("SELECT coalesce(max(id), 0) FROM outbox")

        async def is_published():
            return not await relay.sql("SELECT FROM outbox WHERE id <= %s", newest)

        await eventually(is_published, 120)
        await asyncio.to_thread(cluster.postgres.kill)
    await asyncio.to_thread(replica.fail_over, cluster.postgres)
    await eventually(partial(_is_open, relay), 120)


async def _is_open(relay):
    return await relay.sql(f"SELECT {SQL['ledger_is_open']}") == [(True,)]


async def _read_only(relay, dice):
    for value, seconds in (("on", dice.uniform(1, 5)), ("off", 0)):
        await relay.sql(f"ALTER SYSTEM SET default_transaction_read_only = {value}")
        await relay.sql("SELECT pg_reload_conf()")
        await asyncio.sleep(seconds)


async def _partition(relay, proxies, dice):
    """Its packets are held, with no reset, while every other process goes on."""
    node, known, new_ports, looked_at = dice.choice(relay.nodes), {}, set(), 0

    def is_cut_off(port):
        """Listing a process's ports is slow, so a new connection waits for the next list."""
        nonlocal looked_at
        if port not in known:
            new_ports.add(port)
            if time.monotonic() > looked_at + 0.3:
                known.update(dict.fromkeys(new_ports - known.keys(), False))
                with suppress(psutil.Error):
                    known.update({it.laddr.port: True for it in node.usage.net_connections("tcp4")})
                looked_at = time.monotonic()
        return known.get(port, True)

    with ExitStack() as stack:
        for proxy in proxies:
            stack.enter_context(proxy.partitioning(is_cut_off))
        await asyncio.sleep(dice.uniform(1, 2 * PAUSE_SECONDS_MAX))


async def _replace(relay, cluster, lost_logs, dice):
    (broker,), kafka = (
        cluster.brokers,
        relay.settings.kafka.model_copy(update={"bootstrap_servers": cluster.bootstrap_servers}),
    )
    [(ledger_id,)] = await relay.sql("SELECT ledger_id FROM publisher")

    def read_and_throw_away():
        # This ends the publisher's open transaction, so that the topics can be read to their ends.
        fence = {"bootstrap.servers": kafka.bootstrap_servers, "transactional.id": transactional_id(kafka, ledger_id)}
        Producer(fence).init_transactions(30)
        folder = relay.folder / f"lost-log-{len(lost_logs)}"
        folder.mkdir()
        for stream in (EVENTS, TRANSITIONS, COMPLETIONS, GROUPS):
            (folder / stream).write_bytes(
                pickle.dumps([it.value() for it in read_topics(kafka, [topic(kafka, stream)])])
            )
        lost_logs.append(lambda stream: pickle.loads((folder / stream).read_bytes()))
        replace_cluster(broker)

    broker.proxy.refusing = True
    broker.proxy.cut()
    await asyncio.to_thread(read_and_throw_away)
    broker.proxy.refusing = False
    await relay.command("migrate")
    await relay.command("recover")
    await eventually(partial(_is_open, relay), 120)
