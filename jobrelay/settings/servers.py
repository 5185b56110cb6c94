"""Our own port, and the servers that we depend on."""

from typing import Annotated, Self

from pydantic import Field, SecretStr, model_validator

from jobrelay.schemas.kafka_security import KafkaSecurity
from jobrelay.settings.fields import Count, HttpUrl, Positive, Section, shaped


class ServerSettings(Section):
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 8700
    url: HttpUrl | None = None


class DatabaseSettings(Section):
    url: SecretStr
    connections_max: Annotated[int, Field(ge=2)] = 10


class KafkaSettings(Section, KafkaSecurity):
    bootstrap_servers: Annotated[str, shaped(r"[^\s/,]+(\s*,\s*[^\s/,]+)*", "host:port, or several with commas")]
    topic_prefix: Annotated[str, shaped(r"[A-Za-z0-9._-]{1,120}", "up to 120 letters, digits, `.`, `-` and `_`")] = (
        "jobrelay"
    )
    partitions: Count = 4
    replicas: Count | None = None
    retention_days: Positive = 90
    keep_inputs: bool = True
    session_timeout_seconds: Annotated[float, Field(ge=1)] = 8


class StorageSettings(Section):
    url: Annotated[str, shaped(r"s3://[^/\s]+(/.*)?|file:///.+", "s3://bucket or file:///path")]
    endpoint: HttpUrl | None = None
    region: str | None = None
    access_key: SecretStr | None = None
    secret_key: SecretStr | None = None

    @model_validator(mode="after")
    def _keys_come_in_pairs(self) -> Self:
        if (self.access_key is None) != (self.secret_key is None):
            raise ValueError("set both access_key and secret_key, or neither")
        return self
