"""Connects to the cluster, and explains why if it cannot. Every call here blocks."""

from typing import Any

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AdminClient, ClusterMetadata

from jobrelay.kafka.clients import client_options, silent_log
from jobrelay.schemas.errors import SettingsError, Unavailable
from jobrelay.schemas.kafka_tokens import lasting_refusal, note_login
from jobrelay.settings import KafkaSettings

ADMIN_SECONDS = 10
FIRST_LOOK_SECONDS = 1


def connect(
    kafka: KafkaSettings, seconds: float = ADMIN_SECONDS, *, only: str | None = None
) -> tuple[AdminClient, ClusterMetadata]:
    """Connect, or raise `SettingsError` for a refused login or certificate and `Unavailable` for anything else.

    librdkafka reports all of these to the caller as a timeout. Only the error callback learns the cause.
    With `only`, the metadata is of that one topic, which costs a cluster with many topics far less.
    """
    complaints: list[str] = []

    def note(error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            complaints.append(error.str())

    options: dict[str, Any] = {"error_cb": note, "logger": silent_log, "allow.auto.create.topics": False}
    admin = AdminClient(client_options(kafka) | options)
    waited, failure = 0.0, "no answer"
    while waited < seconds:
        wait = min(max(waited, FIRST_LOOK_SECONDS), seconds - waited)
        waited += wait
        try:
            cluster = admin.list_topics(only, timeout=wait)
        except KafkaException as error:
            failure = error.args[0].str()
        else:
            note_login(kafka)
            return admin, cluster
        admin.poll(0)
        if refusal := next(filter(None, (lasting_refusal(kafka, it) for it in complaints)), None):
            raise SettingsError(refusal)
    raise Unavailable(
        "Kafka is unavailable",
        f"{complaints[-1] if complaints else failure} "
        f"(kafka.bootstrap_servers is {kafka.bootstrap_servers}, reached by {kafka.protocol})",
    )
