"""Finds settings of existing topics that would weaken a guarantee, whoever created the topics."""

import math
from collections.abc import Iterator, Mapping

from confluent_kafka import KafkaError
from confluent_kafka.admin import AdminClient, ClusterMetadata, ConfigResource, ResourceType
from msgspec import Struct

from jobrelay.kafka.admin import ADMIN_SECONDS

REPLICAS_WANTED = 3
MESSAGE_BYTES_WANTED = 1_000_000  # The most that librdkafka sends at once.
DAY_MS = 86_400_000

_UNREADABLE = (KafkaError.TOPIC_AUTHORIZATION_FAILED, KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError._UNSUPPORTED_FEATURE)

Config = Mapping[str, str]


class Fault(Struct, frozen=True):
    topic: str
    problem: str
    fix: str
    is_grave: bool = False  # It breaks a guarantee even if no server ever fails.


def read_configs(admin: AdminClient, names: list[str], seconds: float = ADMIN_SECONDS) -> dict[str, Config]:
    """Return the settings of the topics that we may describe. Blocks, and raises `KafkaException`."""
    asked = [ConfigResource(ResourceType.TOPIC, name) for name in names]
    configs: dict[str, Config] = {}
    for resource, answer in admin.describe_configs(asked, request_timeout=seconds).items() if asked else ():
        error = answer.exception()
        # A topic that was made a moment ago may be unknown to the broker that answers.
        if not error or error.args[0].code() not in _UNREADABLE:
            configs[resource.name] = {name: it.value for name, it in answer.result().items() if it.value is not None}
    return configs


def find_faults(cluster: ClusterMetadata, wanted: Mapping[str, Config], found: Mapping[str, Config]) -> list[Fault]:
    faults: list[Fault] = []
    for name, config in wanted.items():
        if name in found:
            actual = {**config, **found[name]}  # Some managed services hide a setting.
            faults += _keeping_faults(name, config, actual)
            faults += _safety_faults(name, cluster, actual)
        else:
            faults.append(Fault(name, "its settings cannot be read", "Grant DescribeConfigs on it."))
    return faults


def _days(config: Config, name: str) -> float:
    return math.inf if int(config[name]) < 0 else int(config[name]) / DAY_MS


def _keeping_faults(name: str, wanted: Config, actual: Config) -> Iterator[Fault]:
    def fault(setting: str, problem: str, *, is_grave: bool = False) -> Fault:
        return Fault(name, problem, f"Set {setting}={wanted[setting]}.", is_grave)

    policies = {it.strip() for it in actual["cleanup.policy"].split(",")}
    if wanted["cleanup.policy"] == "compact":
        if "delete" in policies:
            expires = (actual.get("retention.ms"), actual.get("retention.bytes")) != ("-1", "-1")
            loss = "an idle spell can delete the last marker, which halts all jobs"
            loss = "a restore can undo the revocations that it deletes" if name.endswith(".revocations") else loss
            harm = loss if expires else "it grows for good"
            yield fault("cleanup.policy", f"it is not purely compacted, so {harm}", is_grave=expires)
        return
    if "compact" in policies:
        yield fault("cleanup.policy", "it is compacted, which drops all but each job's last event", is_grave=True)
    days, days_wanted = _days(actual, "retention.ms"), _days(wanted, "retention.ms")
    if days != days_wanted:
        harm = "replay and recovery reach less far back" if days < days_wanted else "erased data outlasts its date"
        kept = "for good" if days == math.inf else f"{days:g} days"
        yield fault("retention.ms", f"it keeps events {kept}, not kafka.retention_days ({days_wanted:g}), so {harm}")
    if _days(actual, "segment.ms") > _days(wanted, "segment.ms"):
        yield fault("segment.ms", "its segments span more than a day, so erased data outlasts its date")
    if int(actual.get("retention.bytes", -1)) >= 0:
        yield Fault(name, "it drops events early once it is full", "Set retention.bytes=-1.")
    if int(actual.get("max.message.bytes", MESSAGE_BYTES_WANTED)) < MESSAGE_BYTES_WANTED:
        yield Fault(name, "it refuses large events", f"Set max.message.bytes={MESSAGE_BYTES_WANTED} or more.")


def _safety_faults(name: str, cluster: ClusterMetadata, actual: Config) -> Iterator[Fault]:
    replicas = min((len(it.replicas) for it in cluster.topics[name].partitions.values()), default=REPLICAS_WANTED)
    possible, in_sync = min(REPLICAS_WANTED, len(cluster.brokers)), int(actual.get("min.insync.replicas", 2))
    if replicas < possible:
        yield Fault(name, f"its replication factor is {replicas}", f"Reassign it to {possible} replicas.")
    if replicas >= REPLICAS_WANTED and in_sync < 2:
        yield Fault(name, "one broker alone can acknowledge an event", "Set min.insync.replicas=2.")
    if in_sync >= replicas > 1:
        yield Fault(name, "it takes no event while any replica is down", f"Set min.insync.replicas={replicas - 1}.")
    if actual.get("unclean.leader.election.enable") == "true":
        problem = "a replica that lacks acknowledged events can take over"
        yield Fault(name, problem, "Set unclean.leader.election.enable=false.")


def in_words(faults: list[Fault]) -> list[tuple[str, str]]:
    """Return each problem once, with the topics that share it, and its fix."""
    topics: dict[tuple[str, str], list[str]] = {}
    for fault in faults:
        topics.setdefault((fault.problem, fault.fix), []).append(fault.topic)
    return [(f"{', '.join(names)}: {problem}.", fix) for (problem, fix), names in topics.items()]
