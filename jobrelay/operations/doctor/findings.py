"""What a check reports."""

from collections.abc import AsyncIterator
from datetime import timedelta
from typing import Literal

from msgspec import Struct

from jobrelay.workers.lookup import CLOCK_SKEW

SKEW_SECONDS_HARMLESS = 5


class Finding(Struct, frozen=True):
    check: str
    status: Literal["ok", "skipped", "warning", "failed"]
    detail: str
    fix: str | None = None


Findings = AsyncIterator[Finding]


def clock_finding(server: str, ahead: timedelta) -> Finding:
    """Beyond `CLOCK_SKEW`, the lookup of an uncertain create would search the wrong span of time."""
    seconds = abs(ahead.total_seconds())
    if seconds <= SKEW_SECONDS_HARMLESS:
        return Finding("clock", "ok", f"Within {SKEW_SECONDS_HARMLESS} seconds of {server}.")
    side = "behind" if ahead > timedelta(0) else "ahead of"
    return Finding(
        "clock",
        "failed" if abs(ahead) > CLOCK_SKEW else "warning",
        f"This machine is {seconds:.0f} seconds {side} {server}.",
        "Run NTP on this machine and on the database's. Lookups, deadlines and webhook signatures rest on the time.",
    )
