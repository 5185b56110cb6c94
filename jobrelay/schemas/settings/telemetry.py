"""What jobrelay tells about itself."""

from typing import Literal

from jobrelay.schemas.settings.fields import (
    Section,
)


class TelemetrySettings(Section):
    log_format: Literal["text", "json"] = "text"
