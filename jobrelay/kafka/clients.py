"""The options that our guarantees rest on, spelled out once for every librdkafka client."""

import logging
from typing import Any

from jobrelay.kafka.tls import tls_context
from jobrelay.settings import KafkaSettings

log = logging.getLogger("jobrelay.kafka")


def client_options(kafka: KafkaSettings) -> dict[str, Any]:
    if kafka.ca_file or kafka.cert_file:
        tls_context(kafka)  # This raises a clearer error for a bad file than librdkafka does.
    return kafka.librdkafka_options() | {
        "bootstrap.servers": kafka.bootstrap_servers,
        "client.id": "jobrelay",
        "logger": log,
        "log_level": 4,
        "enable.metrics.push": False,
        "socket.nagle.disable": True,
        "reconnect.backoff.max.ms": 1000,
    }


def producer_options(kafka: KafkaSettings) -> dict[str, Any]:
    return client_options(kafka) | {
        "acks": "all",
        "enable.idempotence": True,
        "partitioner": "murmur2_random",  # This chooses the same partitions as the Java client and aiokafka.
        "compression.type": "none",
    }
