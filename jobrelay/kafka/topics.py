"""Our topics: their names, and making them."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource, ResourceType
from confluent_kafka.cimpl import NewTopic

from jobrelay.kafka.clients import client_options
from jobrelay.schemas.errors import JobrelayError, Unavailable
from jobrelay.schemas.settings import KafkaSettings, Settings

ADMIN_SECONDS = 10
REPLICAS_WANTED = 3
SEGMENT_MS = 86_400_000

EVENTS = "provider-events"
TRANSITIONS = "transitions"
COMPLETIONS = "completions"
MARKERS = "publisher-markers"
PROCESSOR_GROUP = "processor"


def topic(kafka: KafkaSettings, stream: str) -> str:
    return f"{kafka.topic_prefix}.{stream}"


def unavailable(error: KafkaException | KafkaError) -> Unavailable:
    cause = error.args[0] if isinstance(error, KafkaException) else error
    return Unavailable(f"Kafka is unavailable: {cause.str()}")


def completion_topic(settings: Settings, tenant: str, route: str | None = None) -> str:
    """A tenant's own topic wins over a route's, which other tenants' subscribers may read."""
    owners = (settings.tenants.get(tenant), settings.routes.get(route or ""))
    own = (owner.completions_topic for owner in owners if owner and owner.completions_topic)
    return next(own, None) or topic(settings.kafka, COMPLETIONS)


def completion_topics(settings: Settings) -> list[str]:
    of_routes = {completion_topic(settings, "", route) for route in settings.routes}
    return sorted({completion_topic(settings, tenant) for tenant in ("", *settings.tenants)} | of_routes)


def copies_expire_at(kafka: KafkaSettings, written_at: datetime) -> datetime:
    """Kafka deletes whole segments, so a record may outlive the retention by one segment's span."""
    return written_at + timedelta(days=kafka.retention_days, milliseconds=SEGMENT_MS)


def _configs(settings: Settings, extra: Sequence[str] = ()) -> dict[str, dict[str, str]]:
    kafka = settings.kafka
    kept = {"cleanup.policy": "delete", "retention.ms": str(int(kafka.retention_days * 86_400_000))}
    kept["segment.ms"] = str(SEGMENT_MS)
    # Compacted, so that the last marker outlives any idle spell.
    compacted = {"cleanup.policy": "compact", "segment.bytes": str(64 * 1024 * 1024)}
    logs = dict.fromkeys([topic(kafka, EVENTS), topic(kafka, TRANSITIONS), *completion_topics(settings), *extra], kept)
    return logs | {topic(kafka, MARKERS): compacted}


def own_topics(settings: Settings) -> list[str]:
    return list(_configs(settings))


def create_topics(settings: Settings, only: str | None = None) -> list[str]:
    """Create what is missing, and set each topic's retention. Returns the names of the new ones. Blocks.

    `only` is a topic of someone else's, which is made if it is missing and otherwise left alone.
    """
    kafka = settings.kafka
    admin = AdminClient(client_options(kafka))
    configs = {only: _configs(settings, [only])[only]} if only else _configs(settings)
    try:
        cluster = admin.list_topics(timeout=ADMIN_SECONDS)
        replicas = kafka.replicas or min(REPLICAS_WANTED, len(cluster.brokers))
        in_sync = {"min.insync.replicas": str(min(2, max(1, replicas - 1)))}
        new = [
            NewTopic(
                name,
                1 if name == topic(kafka, MARKERS) else kafka.partitions,
                replicas,
                config=config | in_sync,
            )
            for name, config in configs.items()
            if name not in cluster.topics
        ]
        old = [
            _retention_change(name, config) for name, config in configs.items() if name in cluster.topics and not only
        ]
        answers = [
            *(admin.create_topics(new, operation_timeout=ADMIN_SECONDS).values() if new else ()),
            *(admin.incremental_alter_configs(old, request_timeout=ADMIN_SECONDS).values() if old else ()),
        ]
        for answer in answers:
            error = answer.exception()
            if error and error.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:
                raise error
    except KafkaException as error:
        raise Unavailable(f"{unavailable(error)} (kafka.bootstrap_servers is {kafka.bootstrap_servers})") from None
    return [created.topic for created in new]


def _retention_change(name: str, config: dict[str, str]) -> ConfigResource:
    entries = [ConfigEntry(key, value, incremental_operation=AlterConfigOpType.SET) for key, value in config.items()]
    return ConfigResource(ResourceType.TOPIC, name, incremental_configs=entries)


def check_topics(settings: Settings, timeout_seconds: float) -> None:
    """Blocks."""
    try:
        present = AdminClient(client_options(settings.kafka)).list_topics(timeout=timeout_seconds).topics
    except KafkaException as error:
        raise unavailable(error) from None
    if missing := [name for name in _configs(settings) if name not in present]:
        raise JobrelayError(f"Kafka lacks the topics {', '.join(missing)}. Run `jobrelay migrate`.")
