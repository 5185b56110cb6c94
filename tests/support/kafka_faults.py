"""What can happen to a Kafka: a topic is deleted, the cluster is replaced, a transaction hangs."""

import asyncio
import shutil
from contextlib import asynccontextmanager
from types import SimpleNamespace

from aiokafka import AIOKafkaProducer
from confluent_kafka.admin import AdminClient

from jobrelay.local.kafka import LocalKafka
from jobrelay.operations.doctor.kafka import check_kafka
from tests.support.relay import Cluster, Relay
from tests.support.waiting import eventually


class TrustingKafka(LocalKafka):
    """It takes transactional records that the coordinator has not heard of, and so never writes their marker."""

    def properties(self, logs):
        return super().properties(logs) + "transaction.partition.verification.enable=false\n"


@asynccontextmanager
async def relay_on(kafka, cluster, folder):
    await asyncio.gather(asyncio.to_thread(kafka.start), asyncio.to_thread(cluster.ensure_running))
    async with Relay(Cluster(SimpleNamespace(kafka=kafka, postgres=cluster.postgres)), folder) as relay:
        yield relay


def replace_cluster(kafka):
    """Start an empty cluster, with another id, at the same address. Blocks."""
    kafka.kill()
    shutil.rmtree(kafka.data_dir / "data")
    vars(kafka).pop("cluster_id", None)
    kafka.start()


def admin_of(relay):
    return AdminClient({"bootstrap.servers": relay.cluster.kafka.bootstrap_servers})


async def delete_topic(relay, stream):
    admin, name = admin_of(relay), f"{relay.name}.{stream}"
    await asyncio.wrap_future(admin.delete_topics([name])[name])
    await eventually(lambda: name not in admin.list_topics(timeout=30).topics)


async def end_without_markers(kafka, transactional_id, records, forgotten, *, commit=True):
    """Write (topic, key, value, headers) records in a transaction whose end never reaches the `forgotten` topics.

    This leaves what KAFKA-20734 does, and needs a `TrustingKafka`.
    """
    async with AIOKafkaProducer(
        bootstrap_servers=kafka.bootstrap_servers, transactional_id=transactional_id
    ) as producer:
        add = producer._txn_manager.maybe_add_partition_to_txn
        producer._txn_manager.maybe_add_partition_to_txn = lambda it: it.topic in forgotten or add(it)
        await producer.begin_transaction()
        for topic, key, value, headers in records:
            await producer.send_and_wait(topic, value, key, headers=headers)
        await (producer.commit_transaction() if commit else producer.abort_transaction())


async def failures_in_kafka(relay):
    """What `jobrelay doctor` finds wrong with Kafka."""
    return [it async for it in check_kafka(relay.settings) if it.status == "failed"]
