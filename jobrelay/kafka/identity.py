"""Tells our topics from others of the same name, and finds those that take no events. Every call here blocks."""

from collections.abc import Mapping

from confluent_kafka import KafkaError, TopicCollection
from confluent_kafka.admin import AclOperation, AdminClient, TopicDescription
from msgspec import Struct

from jobrelay.kafka.admin import ADMIN_SECONDS, connect
from jobrelay.kafka.topics import as_outage, own_topics, private_topics
from jobrelay.settings import Settings

_ABSENT = (KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError.TOPIC_AUTHORIZATION_FAILED)
_NEEDED = {AclOperation.READ, AclOperation.WRITE}


class Topics(Struct, frozen=True):
    ids: dict[str, str]  # Of the topics that exist. Each includes the cluster's id, since some brokers give no other.
    closed: frozenset[str]  # The private topics that are missing, forbidden or without a leader.

    def replaced(self, known_ids: Mapping[str, str]) -> list[str]:
        return sorted(name for name, topic_id in self.ids.items() if known_ids.get(name, topic_id) != topic_id)


def find_topics(settings: Settings, seconds: float) -> tuple[AdminClient, str | None, list[TopicDescription]]:
    """Return a client, the cluster's id, and those of our topics that it shows.

    The client is new, so that nothing which it remembers of an earlier cluster is in the answer.
    """
    names = own_topics(settings)
    admin, cluster = connect(settings.kafka, seconds, only=names[0])
    with as_outage():
        asked = TopicCollection(names)
        answers = admin.describe_topics(asked, include_authorized_operations=True, request_timeout=seconds).values()
        found = [it.result() for it in answers if not ((error := it.exception()) and error.args[0].code() in _ABSENT)]
    return admin, cluster.cluster_id, found


def describe_topics(settings: Settings, seconds: float = ADMIN_SECONDS) -> Topics:
    _, cluster_id, found = find_topics(settings, seconds)
    ids = {it.name: f"{cluster_id} {it.topic_id}" for it in found}
    return Topics(ids, private_topics(settings) - {it.name for it in found if _is_usable(it)})


def _is_usable(found: TopicDescription) -> bool:
    is_allowed = found.authorized_operations is None or _NEEDED.issubset(found.authorized_operations)
    return is_allowed and all(it.leader for it in found.partitions)
