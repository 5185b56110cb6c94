"""Kafka, PostgreSQL and S3 for one run, each with a proxy for jobrelay and a direct port for the checker."""

import asyncio
from contextlib import AsyncExitStack, ExitStack

from confluent_kafka.admin import AdminClient

from jobrelay.kafka.clients import client_options
from jobrelay.local.kafka import LocalKafka
from jobrelay.local.ports import LOOPBACK, remembered_ports
from jobrelay.local.postgres import LocalPostgres
from jobrelay.settings import KafkaSettings
from tests.chaos.proxy import Proxy
from tests.support.relay import Cluster
from tests.support.s3 import LocalS3


class Broker(LocalKafka):
    port_names = ("client", "controller", "proxied")

    def __init__(self, data_dir, node_id, brokers):
        super().__init__(data_dir)
        self.data_dir.mkdir(parents=True)
        self.node_id = node_id
        self.ports = remembered_ports(self.data_dir / "ports.json", self.port_names)
        self.proxy = Proxy(lambda: [self.ports["proxied"]])
        self.cluster_id = brokers[0].cluster_id if brokers else self.cluster_id
        self._brokers = brokers

    def properties(self, logs):
        address = {name: f"{LOOPBACK}:{port}" for name, port in self.ports.items()}
        replicas = len(self._brokers)
        voters = (f"{it.node_id}@{LOOPBACK}:{it.ports['controller']}" for it in self._brokers)
        overrides = {
            "node.id": self.node_id,
            "controller.quorum.voters": ",".join(voters),
            "listeners": "PLAINTEXT://{client},PROXIED://{proxied},CONTROLLER://{controller}".format(**address),
            "advertised.listeners": f"PLAINTEXT://{address['client']},PROXIED://{LOOPBACK}:{self.proxy.port}",
            "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,PROXIED:PLAINTEXT,CONTROLLER:PLAINTEXT",
            "offsets.topic.replication.factor": replicas,
            "transaction.state.log.replication.factor": replicas,
            "transaction.state.log.min.isr": min(2, replicas),
            "min.insync.replicas": min(2, replicas),
        }
        return super().properties(logs) + "".join(f"{name}={value}\n" for name, value in overrides.items())


class ChaosCluster(Cluster):
    def __init__(self, folder, broker_count):
        self.brokers = []
        for node_id in range(1, broker_count + 1):
            self.brokers.append(Broker(folder / f"kafka-{node_id}", node_id, self.brokers))
        self.kafka, self.postgres, self.s3 = self.brokers[0], LocalPostgres(folder / "postgres"), LocalS3(folder / "s3")
        self.postgres_proxy = Proxy(lambda: [self.postgres.port])
        self.s3_proxy = Proxy(lambda: [self.s3.port])
        self._cleanup = AsyncExitStack()

    async def __aenter__(self):
        async with AsyncExitStack() as cleanup:
            for server in (*self.brokers, self.postgres, self.s3):
                cleanup.callback(server.kill)
            await asyncio.to_thread(self._start)
            for proxy in (self.postgres_proxy, self.s3_proxy, *(broker.proxy for broker in self.brokers)):
                await cleanup.enter_async_context(proxy)
            self._cleanup = cleanup.pop_all()
        return self

    async def __aexit__(self, *exception):
        await self._cleanup.aclose()

    def drop_database(self, name):
        """The ledger stays with the logs, for whoever looks into a failed run."""

    def _start(self):
        with ExitStack() as booting:  # A quorum serves only once most of it runs.
            for server in (*self.brokers, self.postgres, self.s3):
                booting.enter_context(server.starting())

    @property
    def bootstrap_servers(self):
        return ",".join(broker.bootstrap_servers for broker in self.brokers)

    def through_proxies(self, database_url):
        return {
            "kafka.bootstrap_servers": ",".join(f"{LOOPBACK}:{broker.proxy.port}" for broker in self.brokers),
            "database.url": database_url.replace(f":{self.postgres.port}/", f":{self.postgres_proxy.port}/"),
            "storage.endpoint": f"http://{LOOPBACK}:{self.s3_proxy.port}",
        }

    def partitions(self):
        """Each topic's partitions, as the brokers see them now."""
        admin = AdminClient(client_options(KafkaSettings(bootstrap_servers=self.bootstrap_servers)))
        return {name: list(topic.partitions.values()) for name, topic in admin.list_topics(timeout=60).topics.items()}
