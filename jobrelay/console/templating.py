"""The templates, and the words and formats that they use."""

import hashlib
import shlex
from datetime import UTC, datetime
from importlib.resources import files
from urllib.parse import quote, urlencode

import jinja2
import msgspec

from jobrelay.service.browsing import COUNT_MAX, EXCERPT_CHARS

ROOT = "/console"
STATIC = {path.name: path.read_bytes() for path in files(__package__).joinpath("static").iterdir()}
_STATIC_VERSION = hashlib.sha256(b"".join(STATIC[name] for name in sorted(STATIC))).hexdigest()[:12]

SPANS = {"5m": 300, "1h": 3600, "24h": 86_400, "7d": 7 * 86_400}
# A URL can only pick one of these notices, so a link cannot put its own words on a page.
NOTICES = {
    "cancel": "The cancel is requested. If the provider finishes first, the job completes.",
    "poll": "A status read is due now.",
    "retry": "This is the retry: a new job with the same input.",
    "resend-callback": "The callback is due again.",
    "erase": "The job is erased. Its key stays used.",
    "resolve": "The review is resolved.",
    "adopt": "The provider's job is adopted.",
    "pause": "The account is paused. Jobs in flight go on.",
    "resume": "The account sends creates again.",
}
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
_INDENTED_CHARS_MAX = 4 * EXCERPT_CHARS


def url(*path: str, **query: object) -> str:
    given = urlencode({name: value for name, value in query.items() if value})
    return "/".join([ROOT, *(quote(part, safe="") for part in path)]) + (f"?{given}" if given else "")


def static(name: str) -> str:
    return url("static", name, v=_STATIC_VERSION)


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


def count(number: int) -> str:
    return f"{COUNT_MAX:,}+" if number > COUNT_MAX else f"{number:,}"


def percent(share: float | None) -> str:
    return "\N{EN DASH}" if share is None else f"{share:.1%}"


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
TEMPLATES.globals |= {"url": url, "static": static, "command": command, "SPANS": SPANS, "WAITS": WAITS}
TEMPLATES.filters |= {"duration": duration, "relative": relative, "utc": utc, "capped": count, "excerpt": excerpt}
TEMPLATES.filters |= {"of": counted, "percent": percent, "total": lambda counts: sum(counts.values())}
TEMPLATES.filters |= {"number": "{:,}".format, "words": lambda name: name.replace("_", " ")}
