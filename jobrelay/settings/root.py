"""Every setting, as one frozen object that is checked at start."""

import re
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, SecretStr, field_validator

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


class Settings(Section):
    public_url: HttpUrl | None = None
    secret_key: Annotated[SecretStr, Field(min_length=16)]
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
        if key and not re.fullmatch("[0-9a-f]{64}", key.get_secret_value()):
            raise ValueError("must be what `jobrelay keys receiver` prints")
        return key

    @field_validator("public_url")
    @classmethod
    def _encrypted_unless_local(cls, url: str | None) -> str | None:
        if url and url.startswith("http://") and not is_loopback(urlsplit(url).hostname or ""):
            raise ValueError("must start with https:// unless its host is loopback")
        return url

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
