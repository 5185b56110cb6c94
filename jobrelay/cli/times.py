"""Times as people type them."""

import re
from datetime import UTC, datetime, timedelta

from jobrelay.schemas.errors import JobrelayError

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}


def parse_time(option: str, text: str | None) -> datetime | None:
    """A time without a zone is local."""
    if text is None:
        return None
    if age := re.fullmatch(r"(\d{1,5})([smhd])", text):
        return datetime.now(UTC) - timedelta(**{_UNITS[age[2]]: int(age[1])})
    try:
        return datetime.fromisoformat(text).astimezone(UTC)
    except ValueError:
        raise JobrelayError(f"{option} takes a time such as 2030-01-31T12:00Z, or an age such as 12h.") from None
