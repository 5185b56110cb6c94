"""`[kafka.options]`: the options of librdkafka's that an operator may set, as none of them bears on a guarantee."""

import re
from collections.abc import Iterator
from typing import Annotated

from pydantic import BeforeValidator

_MILLISECONDS = (r"[1-9]\d{3,}", "a whole number of milliseconds, and at least 1000")

PRODUCER_OPTIONS = ("batch.num.messages", "batch.size", "compression.type", "request.timeout.ms")
_ALLOWED = (
    "broker.address.family",
    "broker.address.ttl",
    "client.dns.lookup",
    "client.id",
    "client.rack",
    "connections.max.idle.ms",
    "debug",
    "metadata.max.age.ms",
    "reconnect.backoff.max.ms",
    "reconnect.backoff.ms",
    "socket.connection.setup.timeout.ms",
    "socket.keepalive.enable",
    "socket.receive.buffer.bytes",
    "socket.send.buffer.bytes",
    "topic.metadata.refresh.interval.ms",
    *PRODUCER_OPTIONS,
)
# aiokafka, which reads the provider events, must be able to work with these too.
_VALUES = {
    "compression.type": ("none|gzip", "none or gzip, as the processor reads no other"),
    "connections.max.idle.ms": _MILLISECONDS,
    "topic.metadata.refresh.interval.ms": _MILLISECONDS,
}


def _flattened(table: dict[str, object], prefix: str = "") -> Iterator[tuple[str, str]]:
    """TOML reads an unquoted `a.b` as nested tables, and a variable's name has `_` for each dot."""
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}".replace("_", "."), str(value).lower() if isinstance(value, bool) else str(value)


def _checked(table: object) -> object:
    if not isinstance(table, dict):
        return table
    options = dict(_flattened(table))
    for name, value in options.items():
        if name not in _ALLOWED:
            raise ValueError(
                f"{name} cannot be set. Only these can, as they cannot break a guarantee: {', '.join(sorted(_ALLOWED))}"
            )
        if name in _VALUES and not re.fullmatch(_VALUES[name][0], value):
            raise ValueError(f"{name} must be {_VALUES[name][1]}")
    return options


KafkaOptions = Annotated[dict[str, str], BeforeValidator(_checked)]
