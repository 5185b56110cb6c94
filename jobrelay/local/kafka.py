"""A real Apache Kafka of one node, as a child process."""

import logging
import shutil
import uuid
from functools import cached_property
from pathlib import Path

from confluent_kafka import KafkaException, Producer

from jobrelay.local.child import Command
from jobrelay.local.fetch import fetch_jars
from jobrelay.local.ports import LOOPBACK, is_listening
from jobrelay.local.programs import find_java
from jobrelay.local.server import LocalServer

# From 4.3.0 on, a restart can drop the markers of a commit, which then blocks its readers (KAFKA-20734).
KAFKA_VERSION = "4.2.2"
COORDINATES = f"org.apache.kafka:kafka_2.13:{KAFKA_VERSION}+org.slf4j:slf4j-simple:1.7.36"

JAVA_OPTIONS = (
    "-Xms256m",
    "-Xmx512m",
    "-XX:+UseSerialGC",
    "-XX:TieredStopAtLevel=1",  # The optimizing compiler would take a core for minutes.
    "-XX:-UsePerfData",
    "-XX:+ExitOnOutOfMemoryError",
    "-Djava.net.preferIPv4Stack=true",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
    "-Dorg.slf4j.simpleLogger.showDateTime=true",
    "-Dorg.slf4j.simpleLogger.dateTimeFormat=yyyy-MM-dd HH:mm:ss",
)

PROPERTIES = """\
process.roles=broker,controller
node.id=1
controller.quorum.voters=1@{host}:{controller}
controller.listener.names=CONTROLLER
listeners=PLAINTEXT://{host}:{client},CONTROLLER://{host}:{controller}
advertised.listeners=PLAINTEXT://{host}:{client}
auto.create.topics.enable=false
# Relative, so that no character of the directory's name needs escaping.
log.dirs={logs}
offsets.topic.replication.factor=1
offsets.topic.num.partitions=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
transaction.state.log.num.partitions=1
share.coordinator.state.topic.replication.factor=1
share.coordinator.state.topic.min.isr=1
group.initial.rebalance.delay.ms=0
group.min.session.timeout.ms=1000
# The default takes a quarter of the heap.
log.cleaner.dedupe.buffer.size=16777216
# A killed broker can register again only once its session has expired.
broker.session.timeout.ms=2000
broker.heartbeat.interval.ms=500
"""

# A broker refuses requests while it boots, so the probe's errors are not logged.
_probe_log = logging.Logger("probe", logging.CRITICAL)


class LocalKafka(LocalServer):
    name = "Kafka"
    port_names = ("client", "controller")
    format_options: tuple[str, ...] = ()

    @property
    def bootstrap_servers(self) -> str:
        return f"{LOOPBACK}:{self.port}"

    @cached_property
    def cluster_id(self) -> str:
        """Make the id that a new data directory is formatted with."""
        return uuid.uuid4().hex[:21] + "A"  # This is 16 bytes in base64, and never starts with a dash.

    def properties(self, logs: str) -> str:
        return PROPERTIES.format(host=LOOPBACK, logs=logs, **self._ports)

    def java_options(self, jars: Path) -> Command:
        return [*JAVA_OPTIONS, "-cp", jars / "*"]

    def _spawn(self) -> None:
        jars = fetch_jars(f"kafka-{KAFKA_VERSION}", COORDINATES, self._report)
        java: Command = [find_java(self._report), *self.java_options(jars)]
        self._report("Starting Kafka")
        if not (self.data_dir / "data").exists():
            self._format(java)
        self._child.spawn([*java, "kafka.Kafka", self._write_properties("data")])

    def _format(self, java: Command) -> None:
        draft = self.data_dir / "data.new"
        shutil.rmtree(draft, ignore_errors=True)
        tool = ["kafka.tools.StorageTool", "format", "-t", self.cluster_id, "-c", self._write_properties(draft.name)]
        self._child.run([*java, *tool, *self.format_options])
        draft.rename(self.data_dir / "data")

    def _write_properties(self, logs: str) -> str:
        file = self.data_dir / "server.properties"
        file.write_text(self.properties(logs))
        return file.name

    def _serves(self) -> bool:
        if not is_listening(self.port):
            return False
        probe = Producer(
            {
                "bootstrap.servers": self.bootstrap_servers,
                "transactional.id": "jobrelay-local-probe",
                "enable.metrics.push": False,
                "retry.backoff.ms": 20,
                "logger": _probe_log,
            }
        )
        try:
            probe.init_transactions(2)
        except KafkaException:
            return False
        return True
