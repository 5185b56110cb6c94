"""Our own port, and the servers that we depend on."""

from typing import Annotated, Self

from pydantic import Field, SecretStr, model_validator

from jobrelay.schemas.kafka_security import KafkaSecurity
from jobrelay.settings.fields import MIB, Count, HttpUrl, Origin, Positive, Section, Several, TopicName, shaped
from jobrelay.settings.kafka_options import KafkaOptions


class ServerSettings(Section):
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 8700
    url: HttpUrl | None = None
    cors_origins: Several[Origin] = ()


class DatabaseSettings(Section):
    url: SecretStr
    connections_max: Annotated[int, Field(ge=2)] = 10


class KafkaSettings(Section, KafkaSecurity):
    bootstrap_servers: Annotated[str, shaped(r"[^\s/,]+(\s*,\s*[^\s/,]+)*", "host:port, or several with commas")]
    topic_prefix: TopicName = "jobrelay"
    partitions: Count = 4
    replicas: Count | None = None
    retention_days: Positive = 90
    keep_inputs: bool = True
    session_timeout_seconds: Annotated[float, Field(ge=1)] = 8
    options: KafkaOptions = Field(default_factory=dict)


class StorageSettings(Section):
    url: Annotated[str, shaped(r"s3://[^/\s]+(/.*)?|file:///.+", "s3://bucket or file:///path")]
    endpoint: HttpUrl | None = None
    region: str | None = None
    access_key: SecretStr | None = None
    secret_key: SecretStr | None = None
    public_url: HttpUrl | None = None
    redirect_bytes_min: Count = 8 * MIB

    @model_validator(mode="after")
    def _keys_come_in_pairs(self) -> Self:
        if (self.access_key is None) != (self.secret_key is None):
            raise ValueError("set both access_key and secret_key, or neither")
        return self

    @model_validator(mode="after")
    def _can_presign(self) -> Self:
        if self.public_url and not (self.url.startswith("s3://") and self.region):
            raise ValueError("public_url needs an s3:// url and its region")
        return self
