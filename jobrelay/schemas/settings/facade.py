"""The facade that speaks Replicate's protocol."""

from jobrelay.schemas.settings.fields import (
    Name,
    Section,
)


class FacadeSettings(Section):
    provider: Name | None = None
