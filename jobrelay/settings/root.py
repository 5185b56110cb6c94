"""Every setting, as one frozen object that is checked as it is loaded."""

import re
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, SecretStr, ValidationInfo, field_validator

from jobrelay.settings.behaviour import (
    CallbackSettings,
    FileSettings,
    LimitSettings,
    RetentionSettings,
    TenantSettings,
    TimingSettings,
)
from jobrelay.settings.facade import FacadeSettings
from jobrelay.settings.fields import HttpUrl, Name, Section, is_loopback
from jobrelay.settings.http_provider import HttpProviderSettings
from jobrelay.settings.prices import Currency
from jobrelay.settings.providers import (
    CogSettings,
    FalSettings,
    KeyedSettings,
    OpenAISettings,
    PluginSettings,
    ProviderSettings,
)
from jobrelay.settings.routes import RouteName, RouteSettings
from jobrelay.settings.servers import DatabaseSettings, KafkaSettings, ServerSettings, StorageSettings
from jobrelay.settings.telemetry import TelemetrySettings

ACCOUNT_SHAPES: dict[str, type[ProviderSettings]] = {
    "replicate": KeyedSettings,
    "fal": FalSettings,
    "runpod": KeyedSettings,
    "openai": OpenAISettings,
    "cog": CogSettings,
    "http": HttpProviderSettings,
}


def account_shape(table: object) -> type[ProviderSettings]:
    return (
        ACCOUNT_SHAPES.get(str(table.get("kind")).strip(), PluginSettings)
        if isinstance(table, dict)
        else ProviderSettings
    )


Account = Annotated[ProviderSettings, BeforeValidator(lambda table: account_shape(table).model_validate(table))]

SECRET_KEY_CHARS_MIN = 16
SecretKey = Annotated[SecretStr, Field(min_length=SECRET_KEY_CHARS_MIN)]


def _one_a_line(keys: object) -> object:
    """A key may hold spaces and commas, so they cannot separate keys as they do the items of other lists."""
    if not isinstance(keys, str):
        return keys
    if keys.startswith("[") or re.search(rf"[^,\n]{{{SECRET_KEY_CHARS_MIN}}},[^,\n]{{{SECRET_KEY_CHARS_MIN}}}", keys):
        raise ValueError("must have one key a line, with no commas or brackets, or be a list in the settings file")
    return [line for line in keys.splitlines() if line.strip()]


class Settings(Section):
    public_url: HttpUrl | None = None
    secret_key: SecretKey
    secret_key_fallbacks: Annotated[tuple[SecretKey, ...], BeforeValidator(_one_a_line)] = ()
    receiver_key: SecretStr | None = None
    log_level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(lambda it: str(it).lower())] = (
        "info"
    )
    currency: Currency = "USD"
    server: ServerSettings = ServerSettings()
    database: DatabaseSettings
    kafka: KafkaSettings
    storage: StorageSettings
    limits: LimitSettings = LimitSettings()
    timing: TimingSettings = TimingSettings()
    files: FileSettings = FileSettings()
    retention: RetentionSettings = RetentionSettings()
    callbacks: CallbackSettings = CallbackSettings()
    telemetry: TelemetrySettings = TelemetrySettings()
    facade: FacadeSettings = FacadeSettings()
    tenants: dict[Name, TenantSettings] = Field(default_factory=dict)
    providers: dict[Name, Account] = Field(default_factory=dict)
    routes: dict[RouteName, RouteSettings] = Field(default_factory=dict)

    @field_validator("receiver_key")
    @classmethod
    def _as_printed(cls, key: SecretStr | None) -> SecretStr | None:
        if key and not re.fullmatch("[0-9a-f]{64}(,[0-9a-f]{64})*", key.get_secret_value()):
            raise ValueError("must be what `jobrelay keys receiver` prints")
        return key

    @field_validator("public_url")
    @classmethod
    def _encrypted_unless_local(cls, url: str | None) -> str | None:
        if url and url.startswith("http://") and not is_loopback(urlsplit(url).hostname or ""):
            raise ValueError("must start with https:// unless its host is loopback")
        return url

    @property
    def secret_keys(self) -> tuple[str, ...]:
        """The first signs and seals. What any of them made is accepted."""
        return tuple(dict.fromkeys(key.get_secret_value() for key in (self.secret_key, *self.secret_key_fallbacks)))

    @field_validator("tenants")
    @classmethod
    def _keep_files_as_asked(
        cls, tenants: dict[str, TenantSettings], info: ValidationInfo
    ) -> dict[str, TenantSettings]:
        for name, tenant in tenants.items():
            erased_after = tenant.retention.over(info.data.get("retention", RetentionSettings())).contents_days
            if erased_after and (tenant.retention.files_days or 0) > erased_after:
                raise ValueError(f"must give {name} a jobs_days of at least its files_days, as files go with their job")
        return tenants

    def retention_of(self, tenant: str) -> RetentionSettings:
        return self.tenants[tenant].retention.over(self.retention) if tenant in self.tenants else self.retention

    @property
    def user_limits(self) -> dict[str, int]:
        """By tenant, how many jobs each of its users may have in flight."""
        return {name: it.user_jobs_in_flight_max for name, it in self.tenants.items() if it.user_jobs_in_flight_max}

    @property
    def local_url(self) -> str:
        host = self.server.host
        host = "127.0.0.1" if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        return f"http://{host}:{self.server.port}"

    @property
    def api_url(self) -> str:
        """Where applications reach the API, and so the base of every link that we hand out."""
        return self.server.url or self.public_url or self.local_url
