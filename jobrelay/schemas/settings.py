"""Every setting, as one frozen object that is checked at start."""

import ipaddress
import re
import shlex
from typing import Annotated, Literal, Self, TypeVar
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    field_validator,
    model_validator,
)

from jobrelay.schemas.names import NAME_PATTERN

MIB = 1024 * 1024


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _http_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("must be a URL that starts with https:// or http://")
    if parts.query or parts.fragment or parts.username:
        raise ValueError("must hold no user, query or fragment")
    return url.rstrip("/")


def _host_pattern(host: str) -> str:
    if not re.fullmatch(r"\*|(\*\.)?[\w.-]+|[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]+", host):
        raise ValueError("must be a host name such as cdn.example.com or *.example.com, with no scheme or port")
    return host.lower()


def _shaped(pattern: str, shape: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"must be {shape}")
        return text

    return AfterValidator(check)


def _not_a_switch(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _split_list(value: object) -> object:
    """Take a list as one string too, as an environment variable must give it."""
    return re.findall(r"""[^\s,\[\]"']+""", value) if isinstance(value, str) else value


def _split_command(value: object) -> object:
    return shlex.split(value) if isinstance(value, str) else value


Item = TypeVar("Item")
Several = Annotated[tuple[Item, ...], BeforeValidator(_split_list)]
TopicName = Annotated[str, _shaped(r"[A-Za-z0-9._-]{1,120}", "up to 120 letters, digits, `.`, `-` and `_`")]
TypePattern = Annotated[str, _shaped(r"[a-z0-9.+-]+/(\*|[a-z0-9._+-]+)", "a type such as image/png or image/*")]
HttpUrl = Annotated[str, AfterValidator(_http_url)]
HostPattern = Annotated[str, AfterValidator(_host_pattern)]
Name = Annotated[str, _shaped(NAME_PATTERN, "up to 63 letters, digits, `-` and `_`")]
Positive = Annotated[float, Field(gt=0, le=1e9), BeforeValidator(_not_a_switch)]
Count = Annotated[int, Field(gt=0), BeforeValidator(_not_a_switch)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True)


class ServerSettings(Section):
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] = 8700
    url: HttpUrl | None = None


class DatabaseSettings(Section):
    url: SecretStr
    connections_max: Annotated[int, Field(ge=2)] = 10


class KafkaSettings(Section):
    bootstrap_servers: Annotated[str, _shaped(r"[^\s/,]+(\s*,\s*[^\s/,]+)*", "host:port, or several with commas")]
    topic_prefix: Annotated[str, _shaped(r"[A-Za-z0-9._-]{1,120}", "up to 120 letters, digits, `.`, `-` and `_`")] = (
        "jobrelay"
    )
    partitions: Count = 4
    replicas: Count | None = None
    retention_days: Positive = 90
    keep_inputs: bool = True
    session_timeout_seconds: Annotated[float, Field(ge=1)] = 8


class StorageSettings(Section):
    url: Annotated[str, _shaped(r"s3://[^/\s]+(/.*)?|file:///.+", "s3://bucket or file:///path")]
    endpoint: HttpUrl | None = None
    region: str | None = None
    access_key: SecretStr | None = None
    secret_key: SecretStr | None = None

    @model_validator(mode="after")
    def _keys_come_in_pairs(self) -> Self:
        if (self.access_key is None) != (self.secret_key is None):
            raise ValueError("set both access_key and secret_key, or neither")
        return self


class LimitSettings(Section):
    body_bytes_max: Count = 32 * MIB
    json_depth_max: Annotated[int, Field(gt=0, le=200)] = 128
    json_values_max: Count = 2_000_000
    file_bytes_max: Count = 10 * 1024 * MIB
    job_files_max: Count = 1000
    signature_age_seconds_max: Positive = 300
    requests_max: Count = 5000
    buffered_bytes_max: Count = 64 * MIB


class TimingSettings(Section):
    lease_seconds: Annotated[float, Field(ge=1)] = 10
    call_timeout_seconds: Positive = 60
    poll_first_seconds: Positive = 1
    poll_first_with_webhooks_seconds: Positive = 20
    poll_interval_seconds_max: Annotated[float, Field(gt=0, le=900)] = 60
    proof_grace_seconds: Positive = 120
    copy_stalled_seconds: Positive = 600
    callback_retry_first_seconds: Positive = 5


class FileSettings(Section):
    allowed_types: Several[TypePattern] | None = None
    scan_command: Annotated[tuple[str, ...], BeforeValidator(_split_command)] = ()
    scan_timeout_seconds: Positive = 300


class RetentionSettings(Section):
    jobs_days: Annotated[Positive, Field(le=36_500)] | None = None
    uploads_days: Annotated[Positive, Field(le=36_500)] | None = None


class CallbackSettings(Section):
    private_hosts: Several[HostPattern] = ()
    timeout_seconds: Positive = 15


class TenantSettings(Section):
    completions_topic: TopicName | None = None


class ProviderSettings(Section):
    """One account at a provider. A field left as None takes the default of its kind."""

    kind: Literal["replicate"]
    api_key: SecretStr
    webhook_secret: Several[SecretStr] = ()
    base_url: HttpUrl | None = None
    asset_hosts: Several[HostPattern] | None = None
    creates_per_second: Positive | None = None
    reads_per_second: Positive | None = None
    jobs_in_flight_max: Count | None = None
    deadline_seconds: Positive | None = None
    tenants: Several[Name] | None = None
    adopt_into: Name | None = None

    @field_validator("api_key")
    @classmethod
    def _fits_a_header(cls, key: SecretStr) -> SecretStr:
        if not re.fullmatch(r"[!-~]+", key.get_secret_value()):
            raise ValueError("must be the key alone: not empty, with no spaces or special characters")
        return key

    @model_validator(mode="after")
    def _adopter_may_use_the_account(self) -> Self:
        if self.adopt_into and not self.serves(self.adopt_into):
            raise ValueError("adopt_into must be one of tenants")
        return self

    def serves(self, tenant: str) -> bool:
        return self.tenants is None or tenant in self.tenants


class Settings(Section):
    public_url: HttpUrl | None = None
    secret_key: Annotated[SecretStr, Field(min_length=16)]
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    server: ServerSettings = ServerSettings()
    database: DatabaseSettings
    kafka: KafkaSettings
    storage: StorageSettings
    limits: LimitSettings = LimitSettings()
    timing: TimingSettings = TimingSettings()
    files: FileSettings = FileSettings()
    retention: RetentionSettings = RetentionSettings()
    callbacks: CallbackSettings = CallbackSettings()
    tenants: dict[Name, TenantSettings] = {}
    providers: dict[Name, ProviderSettings] = {}

    @field_validator("public_url")
    @classmethod
    def _encrypted_unless_local(cls, url: str | None) -> str | None:
        if url and url.startswith("http://") and not is_loopback(urlsplit(url).hostname or ""):
            raise ValueError("must start with https:// unless its host is loopback")
        return url

    @property
    def local_url(self) -> str:
        host = self.server.host
        host = "127.0.0.1" if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        return f"http://{host}:{self.server.port}"

    @property
    def api_url(self) -> str:
        """Where applications reach the API, and so the base of every link that we hand out."""
        return self.server.url or self.public_url or self.local_url
