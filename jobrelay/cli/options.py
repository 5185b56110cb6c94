"""The options that several commands share, and the parsing of times."""

import re
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Annotated, overload

import typer

from jobrelay.schemas.errors import JobrelayError

Config = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Settings file. Default: $JOBRELAY_CONFIG, or jobrelay.toml if it exists."),
]
Port = Annotated[int | None, typer.Option(min=0, max=65535, help="HTTP port; 0 takes a free one. Default: 8700.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON. A list is one object a line.")]
Limit = Annotated[int, typer.Option(min=0, help="How many at most; 0 is all.")]
Tenant = Annotated[str | None, typer.Option(help="Only this tenant's. For operators.")]
Provider = Annotated[str | None, typer.Option(help="Only this account's.")]


_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}


@overload
def parse_time(option: str, text: str, *, ahead: bool = False) -> datetime: ...
@overload
def parse_time(option: str, text: None, *, ahead: bool = False) -> None: ...
def parse_time(option: str, text: str | None, *, ahead: bool = False) -> datetime | None:
    """Parse a time, or a span such as 12h, which counts back from now unless `ahead`. Without a zone, it is local."""
    if text is None:
        return None
    if span := re.fullmatch(r"(\d{1,5})([smhd])", text):
        return datetime.now(UTC) + timedelta(**{_UNITS[span[2]]: int(span[1])}) * (1 if ahead else -1)
    try:
        return datetime.fromisoformat(text).astimezone(UTC)
    except (ValueError, OverflowError):
        other = "a lifetime such as 90d" if ahead else "an age such as 12h"
        raise JobrelayError(f"{option} takes a time such as 2030-01-31T12:00Z, or {other}.") from None


def time_span(since: str | None, until: str | None) -> dict[str, str]:
    """`--since` and `--until` as the API takes them."""
    moments = {"since": parse_time("--since", since), "until": parse_time("--until", until)}
    return {name: moment.isoformat() for name, moment in moments.items() if moment}
