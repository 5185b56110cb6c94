"""Finds which of the ACLs that we need are missing. Every call here blocks."""

from confluent_kafka import KafkaError, KafkaException, Producer, TopicCollection
from confluent_kafka.admin import AclOperation, AdminClient

from jobrelay.kafka.admin import ADMIN_SECONDS
from jobrelay.kafka.clients import producer_options, silent_log
from jobrelay.kafka.topics import as_outage, own_topics, processor_group
from jobrelay.kafka.transactions import transactional_id
from jobrelay.settings import Settings


def missing_rights(admin: AdminClient, settings: Settings, generation: str | None) -> list[str]:
    with as_outage():
        return [*_on_topics(admin, settings), *_on_the_group(admin, settings, generation), *_on_transactions(settings)]


def _on_topics(admin: AdminClient, settings: Settings) -> list[str]:
    """A topic that is missing or hidden is left out. `topic_faults` reports it."""
    names = TopicCollection(own_topics(settings))
    answers = admin.describe_topics(names, include_authorized_operations=True, request_timeout=ADMIN_SECONDS)
    return [
        f"{operation.name.title()} on the topic {name}"
        for name, answer in answers.items()
        for operation in (AclOperation.READ, AclOperation.WRITE)
        if not answer.exception() and _lacks(answer.result().authorized_operations, operation)
    ]


def _on_the_group(admin: AdminClient, settings: Settings, generation: str | None) -> list[str]:
    group = processor_group(settings.kafka, generation)
    answers = admin.describe_consumer_groups([group], include_authorized_operations=True, request_timeout=ADMIN_SECONDS)
    try:
        is_refused = _lacks(answers[group].result().authorized_operations, AclOperation.READ)
    except KafkaException as error:
        if error.args[0].code() not in (KafkaError.GROUP_AUTHORIZATION_FAILED, KafkaError.GROUP_ID_NOT_FOUND):
            raise
        is_refused = error.args[0].code() == KafkaError.GROUP_AUTHORIZATION_FAILED
    return [f"Read on the groups that start with {settings.kafka.topic_prefix}."] if is_refused else []


def _on_transactions(settings: Settings) -> list[str]:
    """This uses its own transactional id, so that it fences no publisher. It writes no record."""
    options = {"transactional.id": transactional_id(settings.kafka, "doctor"), "logger": silent_log}
    try:
        Producer(producer_options(settings.kafka) | options).init_transactions(ADMIN_SECONDS)
    except KafkaException as error:
        if error.args[0].code() != KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED:
            raise
        return [f"Write on the transactional ids that start with {transactional_id(settings.kafka, '')}"]
    return []


def _lacks(allowed: list[AclOperation] | None, operation: AclOperation) -> bool:
    """None means that the broker did not say."""
    return allowed is not None and operation not in allowed
