"""Reading providers' JSON, leniently: an odd value must not cost a paid result. Pure."""

import contextlib
import re
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from jobrelay.adapters.types import NotJson, Unreadable
from jobrelay.runtime.tokens import scrub_text
from jobrelay.schemas.names import PROVIDER_JOB_ID_PATTERN
from jobrelay.schemas.text import JsonText, clean_message, json_text

Shape = TypeVar("Shape")

NULL = Raw(b"null")
METRICS_BYTES_MAX = 1024

_ID = re.compile(PROVIDER_JOB_ID_PATTERN)
_RESETS_IN = re.compile(r"resets in ~?(\d+)s")
# Half of a surrogate pair, as a model that cuts its text mid-character leaves.
_HALF_PAIR = re.compile(rb"\\u(?i:d[89ab][0-9a-f]{2}(?!\\ud[c-f])|(?<!\\ud[89ab]..\\u)d[c-f][0-9a-f]{2})")


def _mend(payload: bytes) -> bytes:
    if b"\\ud" not in payload and b"\\uD" not in payload:
        return payload
    mended = bytearray(payload)
    # An escaped backslash starts no escape, so it is masked for the search.
    for half in _HALF_PAIR.finditer(payload.replace(b"\\\\", b"__")):
        mended[half.start() : half.end()] = b"\\ufffd"
    return bytes(mended)


def decoded(payload: bytes, decode: Callable[[bytes], Shape], what: str) -> tuple[Shape, bytes]:
    """The value, and the payload with its broken escapes mended."""
    try:
        if not payload.isascii():
            payload.decode()
        payload = _mend(payload)
        return decode(payload), payload
    except msgspec.ValidationError as error:
        raise Unreadable(f"It is not {what}: {error}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise NotJson(f"It is not valid JSON: {error}.") from None


def checked_id(value: object) -> str:
    text = str(value) if type(value) is int else value
    if not isinstance(text, str) or not _ID.fullmatch(text) or not text.strip("."):
        raise Unreadable("Its id is not 1 to 256 printable ASCII characters.")
    return text


def label(value: object, chars_max: int = 100) -> str | None:
    return clean_message(value, chars_max) if isinstance(value, str) else None


def output_text(raw: Raw) -> JsonText | None:
    return None if raw == NULL else scrub_text(json_text(raw))


def metrics_text(raw: Raw) -> JsonText | None:
    text = str(raw, "utf-8") if 2 < len(raw) <= METRICS_BYTES_MAX else ""
    return text if text.startswith("{") else None


def moment(value: Any) -> datetime | None:
    """From ISO 8601, or from seconds since 1970."""
    try:
        found = datetime.fromtimestamp(value, UTC) if type(value) in (int, float) else datetime.fromisoformat(value)
    except (TypeError, ValueError, OverflowError, OSError):
        return None
    if not 1970 < found.year < 9999:
        return None
    return found.astimezone(UTC) if found.tzinfo else found.replace(tzinfo=UTC)


def message(value: Any) -> str | None:
    if not value:
        return None
    text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
    return clean_message(scrub_text(text).strip())


def without_fields(payload: bytes, *names: str) -> bytes:
    fields = msgspec.json.decode(payload, type=dict[str, Raw])
    return msgspec.json.encode({name: value for name, value in fields.items() if name not in names})


def parse_error(payload: bytes) -> tuple[str, float | None]:
    """An error's detail, and the wait that it asks for."""
    problem: dict[str, Any] = {}
    with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        problem = msgspec.json.decode(payload, type=dict[str, Any])
    if isinstance(problem.get("error"), dict):
        problem = problem["error"]
    said = next(filter(None, map(problem.get, ("detail", "message", "error", "title"))), None)
    if not payload.lstrip().startswith((b"{", b"<")):  # Plain text, and not a gateway's page.
        said = payload.decode(errors="replace")
    detail = message(said) or "no detail given"
    if code := label(problem.get("code")):
        detail += f" ({code})"
    if isinstance(wait := problem.get("retry_after"), int | float):
        return detail, wait
    hint = _RESETS_IN.search(detail)
    return detail, float(hint[1]) if hint else None
