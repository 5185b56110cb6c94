"""The settings of logs, metrics and traces."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, SecretStr

from jobrelay.settings.fields import HeaderName, HttpUrl, Section


def _fits_a_header(value: SecretStr) -> SecretStr:
    if not re.fullmatch(r"[!-~]([ -~]*[!-~])?", value.get_secret_value()):
        raise ValueError("must be one line of printable ASCII")
    return value


HeaderValue = Annotated[SecretStr, AfterValidator(_fits_a_header)]


class TelemetrySettings(Section):
    log_format: Literal["text", "json"] = "text"
    metrics_token: Annotated[SecretStr, Field(min_length=16), AfterValidator(_fits_a_header)] | None = None
    otlp_endpoint: HttpUrl | None = None
    otlp_headers: dict[HeaderName, HeaderValue] = Field(default_factory=dict)
    trace_ratio: Annotated[float, Field(ge=0, le=1)] = 1
