"""Provider accounts."""

import re
from typing import Literal, Self

from pydantic import (
    SecretStr,
    field_validator,
    model_validator,
)

from jobrelay.schemas.settings.fields import (
    Count,
    HostPattern,
    HttpUrl,
    Name,
    Positive,
    Section,
    Several,
)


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
