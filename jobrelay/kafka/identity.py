"""Tells our topics from others of the same name, and finds those that take no events. Every call here blocks."""

from collections.abc import Mapping

from confluent_kafka import KafkaError, TopicCollection
from confluent_kafka.admin import AclOperation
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


def describe_topics(settings: Settings, seconds: float = ADMIN_SECONDS) -> Topics:
    """This connects anew, so that nothing which a client remembers of an earlier cluster is in the answer."""
    admin, cluster = connect(settings.kafka, seconds)
    names = TopicCollection(own_topics(settings))
    ids, usable = {}, set()
    with as_outage():
        answers = admin.describe_topics(names, include_authorized_operations=True, request_timeout=seconds)
        for name, answer in answers.items():
            if (error := answer.exception()) and error.args[0].code() in _ABSENT:
                continue
            found = answer.result()
            ids[name] = f"{cluster.cluster_id} {found.topic_id}"
            is_allowed = found.authorized_operations is None or _NEEDED.issubset(found.authorized_operations)
            if is_allowed and all(it.leader for it in found.partitions):
                usable.add(name)
    return Topics(ids, private_topics(settings) - usable)
