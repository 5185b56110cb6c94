"""The facade that speaks Replicate's protocol."""

from itertools import pairwise
from typing import Annotated

from pydantic import Field, field_validator

from jobrelay.schemas.requests import YEAR_SECONDS
from jobrelay.settings.fields import MIB, Count, Name, Section, shaped

ModelPrefix = Annotated[
    str, shaped(r"[a-z0-9][a-z0-9_.-]*/[a-z0-9_.-]*", "owner/ or owner/start-of-name, in lower case")
]


class FacadeSettings(Section):
    provider: Name | None = None
    link_seconds: Annotated[Count, Field(le=YEAR_SECONDS)] | None = None
    file_bytes_max: Count = 100 * MIB
    model_prefixes: dict[Name, ModelPrefix] = Field(default_factory=dict)

    @field_validator("model_prefixes")
    @classmethod
    def _no_model_has_two_tenants(cls, prefixes: dict[str, str]) -> dict[str, str]:
        for shorter, longer in pairwise(sorted(prefixes.values())):
            if longer.startswith(shorter):
                raise ValueError(f"must not overlap, as {shorter} and {longer} do")
        return prefixes

    def tenant_of_model(self, model: str) -> str | None:
        return next((tenant for tenant, start in self.model_prefixes.items() if model.lower().startswith(start)), None)
