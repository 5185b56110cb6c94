"""The options that our guarantees rest on, spelled out once for every client."""

import logging
from functools import cache
from typing import Any

from confluent_kafka import KafkaException, Producer

from jobrelay.kafka.tls import tls_context
from jobrelay.schemas.errors import SettingsError
from jobrelay.schemas.kafka_security import KEEP_ALIVE
from jobrelay.schemas.kafka_tokens import token_options
from jobrelay.settings import KafkaSettings
from jobrelay.settings.kafka_options import PRODUCER_OPTIONS

log = logging.getLogger("jobrelay.kafka")
silent_log = logging.Logger("silent", logging.CRITICAL)  # librdkafka's own log would only repeat our error.

_DEFAULTS = KEEP_ALIVE | {"client.id": "jobrelay", "reconnect.backoff.max.ms": "1000"}


def tunable_options(kafka: KafkaSettings) -> dict[str, str]:
    return _DEFAULTS | kafka.options


def client_options(kafka: KafkaSettings) -> dict[str, Any]:
    """This blocks while a token is fetched, and raises `Unavailable` if none can be had."""
    if kafka.ca_file or kafka.cert_file:
        tls_context(kafka)  # This raises a clearer error for a bad file than librdkafka does.
    tunable = tunable_options(kafka)
    if kafka.options:
        _check_values(*tunable.items())
    return {
        **{name: value for name, value in tunable.items() if name not in PRODUCER_OPTIONS},
        **kafka.librdkafka_options(),
        **token_options(kafka),
        "bootstrap.servers": kafka.bootstrap_servers,
        "logger": log,
        "log_level": 4,
        "enable.metrics.push": False,
        "socket.nagle.disable": True,
    }


def producer_options(kafka: KafkaSettings) -> dict[str, Any]:
    return {
        **client_options(kafka),
        "compression.type": "none",
        **kafka.options,
        "acks": "all",
        "enable.idempotence": True,
        "partitioner": "murmur2_random",  # This chooses the same partitions as the Java client and aiokafka.
    }


@cache
def _check_values(*options: tuple[str, str]) -> None:
    """Only librdkafka knows each option's range. A client with no brokers connects to nothing."""
    try:
        Producer(dict(options), logger=silent_log)
    except KafkaException as error:
        raise SettingsError(f"kafka.options: {error.args[0].str()}") from None
