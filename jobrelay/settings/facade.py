"""The facade that speaks Replicate's protocol."""

from typing import Annotated

from pydantic import Field

from jobrelay.schemas.requests import YEAR_SECONDS
from jobrelay.settings.fields import MIB, Count, Name, Section


class FacadeSettings(Section):
    provider: Name | None = None
    link_seconds: Annotated[Count, Field(le=YEAR_SECONDS)] | None = None
    file_bytes_max: Count = 100 * MIB
