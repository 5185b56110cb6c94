"""Names our topics, and creates and checks them."""

import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from functools import cache

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource, ResourceType
from confluent_kafka.cimpl import NewTopic

from jobrelay.kafka.admin import ADMIN_SECONDS, connect
from jobrelay.kafka.clients import log
from jobrelay.kafka.topic_faults import DAY_MS, REPLICAS_WANTED, Fault, find_faults, in_words, read_configs
from jobrelay.schemas.errors import JobrelayError, Unavailable
from jobrelay.settings import KafkaSettings, Settings

SEGMENT_MS = DAY_MS

EVENTS = "provider-events"
TRANSITIONS = "transitions"
COMPLETIONS = "completions"
GROUPS = "groups"
GROUP_TRANSITIONS = "group-transitions"
MARKERS = "publisher-markers"
REVOCATIONS = "revocations"
PROCESSOR_GROUP = "processor"

_REFUSALS = (
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
    KafkaError.POLICY_VIOLATION,
    KafkaError.INVALID_CONFIG,
    KafkaError.INVALID_REQUEST,
    KafkaError.INVALID_PARTITIONS,
    KafkaError.INVALID_REPLICATION_FACTOR,
    KafkaError._UNSUPPORTED_FEATURE,
)
# Managed services keep some settings to themselves, and not all say which. So each try leaves out different ones,
# and `topic_faults` then judges the service's own values. No try leaves out the retention or the cleanup policy.
_SEGMENTS = ("segment.ms", "segment.bytes")
_LEFT_OUT = ((), _SEGMENTS, ("min.insync.replicas",), (*_SEGMENTS, "min.insync.replicas"))
# The setting of ours that a word in a refusal points to.
_SETTINGS = {"retention": "retention_days", "replication factor": "replicas", "partitions": "partitions"}


def topic(kafka: KafkaSettings, stream: str) -> str:
    return f"{kafka.topic_prefix}.{stream}"


def processor_group(kafka: KafkaSettings, generation: str | None) -> str:
    return topic(kafka, f"{PROCESSOR_GROUP}.{generation}" if generation else PROCESSOR_GROUP)


def unavailable(error: KafkaException | KafkaError) -> Unavailable:
    cause = error.args[0] if isinstance(error, KafkaException) else error
    return Unavailable("Kafka is unavailable", cause.str())


@contextmanager
def as_outage() -> Iterator[None]:
    """Turn any error of librdkafka's into `Unavailable`."""
    try:
        yield
    except KafkaException as error:
        raise unavailable(error) from None


def completion_topic(settings: Settings, tenant: str, route: str | None = None) -> str:
    """A tenant's own topic wins over a route's, which other tenants' subscribers may read."""
    owners = (settings.tenants.get(tenant), settings.routes.get(route or ""))
    own = (owner.completions_topic for owner in owners if owner and owner.completions_topic)
    return next(own, None) or topic(settings.kafka, COMPLETIONS)


def completion_topics(settings: Settings) -> list[str]:
    of_routes = {completion_topic(settings, "", route) for route in settings.routes}
    return sorted({completion_topic(settings, tenant) for tenant in ("", *settings.tenants)} | of_routes)


def private_topic(settings: Settings, tenant: str, route: str | None) -> str | None:
    """Like `completion_topic`, but None for the common one. Trouble with a private topic stops only its own events."""
    name = completion_topic(settings, tenant, route)
    return None if name == topic(settings.kafka, COMPLETIONS) else name


def private_topics(settings: Settings) -> frozenset[str]:
    return frozenset(completion_topics(settings)) - {topic(settings.kafka, COMPLETIONS)}


def copies_expire_at(kafka: KafkaSettings, written_at: datetime) -> datetime:
    """Kafka deletes whole segments, so a record may outlive the retention by one segment's span."""
    return written_at + timedelta(days=kafka.retention_days, milliseconds=SEGMENT_MS)


def _configs(settings: Settings, extra: Sequence[str] = ()) -> dict[str, dict[str, str]]:
    kafka = settings.kafka
    kept = {"cleanup.policy": "delete", "retention.ms": str(int(kafka.retention_days * DAY_MS))}
    kept["segment.ms"] = str(SEGMENT_MS)
    # The marker topic is compacted, so that the last marker never expires, however long nothing is published.
    compacted = {"cleanup.policy": "compact", "segment.bytes": str(64 * 1024 * 1024)}
    names = [topic(kafka, stream) for stream in (EVENTS, TRANSITIONS, GROUPS, GROUP_TRANSITIONS)]
    logs = dict.fromkeys([*names, *completion_topics(settings), *extra], kept)
    return logs | {topic(kafka, MARKERS): compacted, topic(kafka, REVOCATIONS): compacted}


def own_topics(settings: Settings) -> list[str]:
    return list(_configs(settings))


def create_topics(settings: Settings, only: str | None = None) -> list[str]:
    """Create missing topics, update the others' retention where allowed, and return the new ones' names. Blocks.

    With `only`, handle just that topic. It belongs to someone else, so it is left alone if it exists.
    """
    admin, cluster = connect(settings.kafka)
    configs = {only: _configs(settings, [only])[only]} if only else _configs(settings)
    missing = {name: config for name, config in configs.items() if name not in cluster.topics}
    with as_outage():
        if not only:
            _set_retention(admin, {name: config for name, config in configs.items() if name not in missing})
        return _create(admin, settings.kafka, len(cluster.brokers), missing) if missing else []


def _create(admin: AdminClient, kafka: KafkaSettings, brokers: int, configs: dict[str, dict[str, str]]) -> list[str]:
    replicas = kafka.replicas or min(REPLICAS_WANTED, brokers)
    in_sync = {"min.insync.replicas": str(min(2, max(1, replicas - 1)))}
    quiet = {topic(kafka, stream) for stream in (MARKERS, REVOCATIONS, GROUPS, GROUP_TRANSITIONS)}
    partitions = {name: 1 if name in quiet else kafka.partitions for name in configs}
    configs = {name: config | in_sync for name, config in configs.items()}
    created, refused = [], dict.fromkeys(configs, "")
    for left_out in _LEFT_OUT:
        asked = {name: {key: it for key, it in configs[name].items() if key not in left_out} for name in refused}
        new = [NewTopic(name, partitions[name], replicas, config=config) for name, config in asked.items()]
        refused = {}
        for name, answer in admin.create_topics(new, operation_timeout=ADMIN_SECONDS).items() if new else ():
            error = answer.exception()
            if error is None:
                created.append(name)
            elif error.args[0].code() in _REFUSALS:
                refused[name] = error.args[0].str().rstrip(".")
            elif error.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:
                raise error
    if refused:
        reason = next(iter(refused.values()))
        advice = "If they exist, grant access to them. Otherwise have them made, with `kafka-topics.sh --create` and:"
        hint = "".join(f" Check kafka.{setting}." for word, setting in _SETTINGS.items() if word in reason.lower())
        lines = [f"Kafka refuses to create topics: {reason}.{hint} {advice}"]
        for name in refused:
            options = "".join(f" --config {key}={value}" for key, value in configs[name].items())
            lines.append(f"  --topic {name} --partitions {partitions[name]} --replication-factor {replicas}{options}")
        raise JobrelayError("\n".join(lines))
    # Brokers hear of a new topic a moment after the controller has answered.
    give_up_at = time.monotonic() + ADMIN_SECONDS
    while configs.keys() - admin.list_topics(timeout=ADMIN_SECONDS).topics.keys() and time.monotonic() < give_up_at:
        time.sleep(0.05)
    return created


def _set_retention(admin: AdminClient, wanted: dict[str, dict[str, str]]) -> None:
    """A setting that we may not change is left as it is, and `topic_faults` reports it.

    Each setting has its own request, because one that is refused undoes the others in its request.
    """
    changes: dict[str, list[ConfigResource]] = {}
    for name, found in read_configs(admin, list(wanted)).items():
        for key, value in wanted[name].items():
            if found.get(key) != value:
                entries = [ConfigEntry(key, value, incremental_operation=AlterConfigOpType.SET)]
                changes.setdefault(key, []).append(
                    ConfigResource(ResourceType.TOPIC, name, incremental_configs=entries)
                )
    for request in changes.values():
        for answer in admin.incremental_alter_configs(request, request_timeout=ADMIN_SECONDS).values():
            if (error := answer.exception()) and error.args[0].code() not in _REFUSALS:
                raise error


def require_topics(settings: Settings, found: Collection[str]) -> None:
    """Raise if a topic is missing that everyone needs."""
    if missing := [name for name in own_topics(settings) if name not in found and name not in private_topics(settings)]:
        raise JobrelayError(
            f"Kafka lacks the topics {', '.join(missing)}, or hides them from this user. Run `jobrelay migrate`."
        )


def topic_faults(settings: Settings, seconds: float = ADMIN_SECONDS) -> list[Fault]:
    """Raises if a topic is missing that everyone needs. Blocks."""
    admin, cluster = connect(settings.kafka, seconds)
    require_topics(settings, cluster.topics)
    wanted = {name: config for name, config in _configs(settings).items() if name in cluster.topics}
    problem, fix = "it is missing or hidden, so its completions wait", "Run `jobrelay migrate`, or grant access to it."
    missing = [Fault(name, problem, fix, is_grave=True) for name in sorted(private_topics(settings) - wanted.keys())]
    with as_outage():
        return missing + find_faults(cluster, wanted, read_configs(admin, list(wanted), seconds))


def check_topics(settings: Settings, timeout_seconds: float) -> None:
    """Blocks. A fault is only logged: refusing to run would lose the webhooks of jobs that are paid for."""
    if faults := topic_faults(settings, timeout_seconds):
        _warn_once(" ".join(f"{problem} {fix}" for problem, fix in in_words(faults)))


@cache
def _warn_once(text: str) -> None:
    log.warning("%s", text)
