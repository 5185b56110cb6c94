"""The templates, and the words and formats that they use."""

import hashlib
import shlex
from datetime import UTC, datetime
from decimal import Decimal
from importlib.resources import files

import jinja2
import msgspec

from jobrelay.schemas.bills import money
from jobrelay.schemas.records import JobRow
from jobrelay.service.browsing import COUNT_MAX, EXCERPT_CHARS

ROOT = "/console"
STATIC = {path.name: path.read_bytes() for path in files(__package__).joinpath("static").iterdir()}
_STATIC_VERSION = hashlib.sha256(b"".join(STATIC[name] for name in sorted(STATIC))).hexdigest()[:12]

SPANS = {"5m": 300, "1h": 3600, "24h": 86_400, "7d": 7 * 86_400}
WAITS = {
    "earlier_job": "an earlier job",
    "submit": "its turn",
    "provider_account": "a stopped account",
    "create_reply": "the create's reply",
    "lookup": "proof of its create",
    "review": "a review",
    "provider": "the provider",
    "cancel": "its cancel",
    "files": "the copy of its files",
}
PERIODS = {"day": "a day", "month": "a month", "total": "in all"}
_INDENTED_CHARS_MAX = 4 * EXCERPT_CHARS


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "\N{EN DASH}"
    if abs(seconds) < 0.9995:
        return f"{seconds * 1000:.0f} ms" if seconds else "0 s"
    for unit, length, below in (("s", 1, 120), ("min", 60, 120), ("h", 3600, 48)):
        if abs(seconds) < length * below:
            return f"{seconds / length:.3g} {unit}"
    return f"{seconds / 86_400:,.0f} d"


def relative(moment: datetime) -> str:
    seconds = (datetime.now(UTC) - moment).total_seconds()
    length = abs(seconds)
    unit = next(unit for unit in (86_400, 3600, 60, 1) if length >= 2 * unit or unit == 1)
    text = duration(length // unit * unit)
    return "now" if length < 1 else f"{text} ago" if seconds > 0 else f"in {text}"


def utc(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S.%f}"[:-3] + " UTC"


def capped(number: int) -> str:
    return f"{COUNT_MAX:,}+" if number > COUNT_MAX else f"{number:,}"


def percent(share: float | None) -> str:
    return "\N{EN DASH}" if share is None else f"{share:.1%}"


def amount(value: Decimal | str | int | None, currency: str = "") -> str:
    """Show at least cents, and up to six decimals where a small price needs them."""
    if value is None:
        return "\N{EN DASH}"
    number = Decimal(value)
    decimals = 2 if number >= 100 else len(money(round(number, 6)).partition(".")[2])
    return f"{number:,.{max(decimals, 2)}f}\N{NO-BREAK SPACE}{currency}".rstrip()


def price(rows: list[JobRow]) -> Decimal | None:
    """What sending these jobs again would cost, with one file each. None unless every price is known beforehand."""
    quotes = [row.billing and row.billing.quote(row.provider, row.model) for row in rows]
    known = [it.fixed + it.per_file for it in quotes if it and it.fixed is not None and not it.per_usage]
    return sum(known, Decimal(0)) if len(known) == len(rows) else None


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def excerpt(document: str | bytes | msgspec.Raw) -> str:
    """Format a document for a page: indent JSON without changing its numbers, and cut what is too long."""
    text = document if isinstance(document, str) else bytes(document).decode(errors="backslashreplace")
    if len(text) > EXCERPT_CHARS:
        return f"{text[:EXCERPT_CHARS]}… (cut short)"
    try:
        indented = msgspec.json.format(text, indent=2)
    except (msgspec.DecodeError, RecursionError):
        return text
    return indented if len(indented) <= _INDENTED_CHARS_MAX else text


def command(*words: str) -> str:
    return shlex.join(["jobrelay", *words])


TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
TEMPLATES.globals |= {
    "COUNT_MAX": COUNT_MAX,
    "PERIODS": PERIODS,
    "SPANS": SPANS,
    "STATIC_VERSION": _STATIC_VERSION,
    "WAITS": WAITS,
    "command": command,
}
TEMPLATES.filters |= {it.__name__: it for it in (amount, capped, duration, excerpt, percent, price, relative, utc)}
TEMPLATES.filters |= {"of": counted, "number": "{:,}".format, "words": lambda name: name.replace("_", " ")}
