"""JSON Schemas and the AsyncAPI document, made from the event types. `make contracts` writes them into docs/."""

from typing import Any

import msgspec

from jobrelay.schemas.events import Completion, Transition
from jobrelay.schemas.groups import GroupEnd, GroupTransition
from jobrelay.schemas.observation import SCHEMA_VERSION, ProviderEvent

# Each row holds a topic, its event type, its records' key and a description.
TOPICS: tuple[tuple[str, type, str, str], ...] = (
    ("completions", Completion, "The job's id", "Exactly one for each job. Read with isolation.level=read_committed."),
    ("transitions", Transition, "The job's id", "Every state change. Read with isolation.level=read_committed."),
    (
        "groups",
        GroupEnd,
        "tenant/group",
        "Exactly one for each group. Read with isolation.level=read_committed.",
    ),
    ("group-transitions", GroupTransition, "tenant/group", "Each group's close and end, for a recovery."),
    ("provider-events", ProviderEvent, "provider:provider_job_id", "Each verified webhook and status read."),
)


def documents() -> dict[str, dict[str, Any]]:
    """Return each document by its file name."""
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    schemas = {f"{topic}.schema.json": dialect | msgspec.json.schema(event) for topic, event, _, _ in TOPICS}
    return schemas | {"asyncapi.json": _asyncapi()}


def _asyncapi() -> dict[str, Any]:
    payloads, schemas = msgspec.json.schema_components(
        [it[1] for it in TOPICS], ref_template="#/components/schemas/{name}"
    )
    channels, operations = {}, {}
    for (topic, event, key, description), payload in zip(TOPICS, payloads, strict=True):
        message = {"payload": payload, "bindings": {"kafka": {"key": {"type": "string", "description": key}}}}
        if event is not ProviderEvent:
            names = ("tenant", "type", "content-type")
            message["headers"] = {"type": "object", "properties": {name: {"type": "string"} for name in names}}
        channels[topic] = {
            "address": f"{{prefix}}.{topic}",
            "description": description,
            "parameters": {"prefix": {"description": "The setting kafka.topic_prefix", "default": "jobrelay"}},
            "messages": {event.__name__: message},
        }
        operations[f"send-{topic}"] = {"action": "send", "channel": {"$ref": f"#/channels/{topic}"}}
    return {
        "asyncapi": "3.0.0",
        "info": {"title": "jobrelay", "version": str(SCHEMA_VERSION)},
        "defaultContentType": "application/json",
        "channels": channels,
        "operations": operations,
        "components": {"schemas": schemas},
    }
