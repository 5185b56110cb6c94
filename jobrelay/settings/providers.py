"""Provider accounts."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, SecretStr, model_validator

from jobrelay.schemas.paths import checked_path, is_path
from jobrelay.schemas.states import IfUncertain
from jobrelay.settings.fields import Count, HostPattern, HttpUrl, Name, Positive, Section, Several, shaped
from jobrelay.settings.prices import BudgetSettings, Price


def _fits_a_header(key: SecretStr) -> SecretStr:
    if not re.fullmatch(r"[!-~]+", key.get_secret_value()):
        raise ValueError("must be the key alone: not empty, with no spaces or special characters")
    return key


def _model_or_path(text: str) -> str:
    return checked_path(text) if is_path(text) else text


Key = Annotated[SecretStr, AfterValidator(_fits_a_header)]


class ProviderSettings(Section):
    """One account at a provider. A field left as None takes the default of its kind."""

    kind: str
    api_key: Key | None = None
    webhook_secret: Several[SecretStr] = ()
    base_url: HttpUrl | None = None
    asset_hosts: Several[HostPattern] | None = None
    creates_per_second: Positive | None = None
    reads_per_second: Positive | None = None
    jobs_in_flight_max: Count | None = None
    deadline_seconds: Positive | None = None
    if_uncertain: IfUncertain | None = None
    prices: dict[str, Price] = Field(default_factory=dict)
    budget: BudgetSettings | None = None
    tenants: Several[Name] | None = None
    adopt_into: Name | None = None
    adopt_metadata: Several[Annotated[str, Field(min_length=1)]] = ()
    adopt_model: Annotated[str, AfterValidator(_model_or_path)] | None = None
    adopt_listed: Literal["ours", "all", "none"] = "ours"
    forward_url: (
        Annotated[str, shaped(r"https?://[^\s/?#@]+(/[^\s?#]*)?", "an http or https URL with no user or query")] | None
    ) = None

    @model_validator(mode="after")
    def _adopter_may_use_the_account(self) -> Self:
        if self.adopt_into and not self.serves(self.adopt_into):
            raise ValueError("adopt_into must be one of tenants")
        if self.adopt_listed == "all" and not self.adopt_into:
            raise ValueError("adopt_listed needs adopt_into")
        return self

    @property
    def default_model(self) -> str | None:
        return None if is_path(self.adopt_model) else self.adopt_model

    def serves(self, tenant: str) -> bool:
        return self.tenants is None or tenant in self.tenants


class KeyedSettings(ProviderSettings):
    api_key: Key


class FalSettings(KeyedSettings):
    user_id: str | None = None
    keys_url: HttpUrl = "https://rest.fal.ai/.well-known/jwks.json"
    history_url: HttpUrl | None = None
    storage_url: HttpUrl | None = None


class OpenAISettings(KeyedSettings):
    organization: str | None = None
    project: str | None = None


class CogSettings(ProviderSettings):
    base_url: HttpUrl
    live_output: bool = False


class PluginSettings(ProviderSettings):
    options: dict[str, Any] = Field(default_factory=dict)
