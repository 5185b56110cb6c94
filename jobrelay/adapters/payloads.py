"""Pure functions that read providers' JSON. They are lenient, because an odd value must not cost a paid result."""

import contextlib
import re
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

from jobrelay.adapters.types import NotJson, Record, Unreadable
from jobrelay.net.tokens import scrub_text
from jobrelay.schemas.names import PROVIDER_JOB_ID_PATTERN
from jobrelay.schemas.text import (
    JsonText,
    clean_message,
    json_text,
    nests_deeper_than,
    parse_leniently,
    parse_mending,
    with_whole_characters,
)

Shape = TypeVar("Shape")

NULL = Raw(b"null")
METRICS_BYTES_MAX = 1024
METRIC_BYTES_MAX = 128
LOGS_CHARS_MAX = 16_000
EXCERPT_CHARS_MAX = 500
WAIT_SECONDS_MAX = 365 * 86_400
# This is above any limits.json_depth_max, which the finalizer applies, and far below what parsers can handle.
DEPTH_MAX = 256

_ID = re.compile(PROVIDER_JOB_ID_PATTERN)
_WAIT_HINT = re.compile(r"(?:resets|retry) in ~?(\d{1,7}(?:\.\d+)?)s")
_STARTS_AS_JSON = re.compile(rb'(?:\xef\xbb\xbf)?\s*[\[{"]')
_UNDECODABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode


def decoded(payload: bytes, decode: Callable[[bytes], Shape], what: str) -> tuple[Shape, bytes]:
    """Return the value, and the payload as valid JSON. A payload is repaired only if it fails to decode."""
    try:
        return _strictly(payload, decode), payload
    except _UNDECODABLE as error:
        failure: Exception = error
    if _STARTS_AS_JSON.match(payload):
        # Try repairing characters first. Repairing values costs more, because it builds an object for each.
        for mend in (with_whole_characters, _with_sound_values):
            try:
                mended = mend(payload)
                return _strictly(mended, decode), mended
            except (ValueError, *_UNDECODABLE) as error:
                failure = error
    if isinstance(failure, msgspec.ValidationError):
        raise Unreadable(f"It is not {what}: {failure}.")
    raise NotJson(f"It is not valid JSON: {failure}.")


def _strictly(payload: bytes, decode: Callable[[bytes], Shape]) -> Shape:
    if not payload.isascii():
        payload.decode()  # A decoder does not check the text that it passes over.
    if nests_deeper_than(payload, DEPTH_MAX):
        raise RecursionError("It nests too deep")
    return decode(payload)


def _with_sound_values(payload: bytes) -> bytes:
    return msgspec.json.encode(parse_mending(payload, DEPTH_MAX))


def listed(items: Iterable[Raw], parse: Callable[[bytes], Record]) -> list[Record]:
    """Parse the items of a page that have an id. One with an odd status may still be the job that we look for."""
    records = []
    for item in items:
        try:
            records.append(parse(bytes(item)))
        except Unreadable:
            with contextlib.suppress(Unreadable, msgspec.DecodeError):
                records.append(parse(msgspec.json.encode({**_decode_fields(item), "status": "listed"})))
    return records


def value_of(raw: Raw) -> Any:
    return parse_leniently(str(raw, "utf-8"), DEPTH_MAX)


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
    """Metrics are published as they are, so each must be one that any parser reads."""
    if len(raw) > METRICS_BYTES_MAX:
        raw = Raw(without_large_values(bytes(raw), METRIC_BYTES_MAX))
    text = str(raw, "utf-8") if 2 < len(raw) <= METRICS_BYTES_MAX else ""
    if not text.startswith("{"):
        return None
    try:
        msgspec.json.decode(raw)
    except msgspec.ValidationError:
        return msgspec.json.encode(value_of(raw)).decode()
    return text


def moment(value: Any) -> datetime | None:
    """Parse a time in ISO 8601, or in seconds since 1970."""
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


def last_logs(logs: str | None) -> str | None:
    """Return the end of the logs. They are scrubbed before the cut, which could leave a token unrecognizable."""
    end = scrub_text((logs or "")[-2 * LOGS_CHARS_MAX :])
    if len(end) > LOGS_CHARS_MAX:
        end = "…" + end[1 - LOGS_CHARS_MAX :]
    return clean_message(end, LOGS_CHARS_MAX) or None


def without_fields(payload: bytes, *names: str) -> bytes:
    return msgspec.json.encode({name: value for name, value in _decode_fields(payload).items() if name not in names})


def with_field_of(other: bytes, name: str, payload: bytes) -> bytes:
    """Copy one field of `other` into the payload. If there is no such field, return the payload unchanged."""
    with contextlib.suppress(msgspec.ValidationError, KeyError):
        return msgspec.json.encode({**_decode_fields(payload), name: _decode_fields(other)[name]})
    return payload


def without_large_values(document: bytes, bytes_max: int, levels: int = 3) -> bytes:
    """Replace each value over `bytes_max` with null. Objects in the outer `levels` keep their small fields."""
    if len(document) <= bytes_max:
        return document
    if not (levels and document.lstrip().startswith(b"{")):
        return b"null"
    fields = _decode_fields(document).items()
    return msgspec.json.encode(
        {name: Raw(without_large_values(bytes(it), bytes_max, levels - 1)) for name, it in fields}
    )


def error_message(body: Any) -> str | None:
    """Return the words and the code of a decoded error, from the fields in which providers usually put them."""
    if not isinstance(body, dict):
        return message(body) if isinstance(body, str) else None
    problem = _problem_in(body)
    names = ("detail", "message", "msg", "error_description", "error", "title")
    said, code = message(next(filter(None, map(problem.get, names)), None)), problem.get("code")
    code = label(str(code)) if code and type(code) in (str, int) else None
    return clean_message(f"{said} ({code})") if said and code else said or code


def _problem_in(body: dict[str, Any]) -> dict[str, Any]:
    return error if isinstance(error := body.get("error"), dict) else body


def excerpt(body: Any) -> str | None:
    """Return the start of a decoded body, for one whose words are in no usual field."""
    return label(message(body), EXCERPT_CHARS_MAX)


def parse_error(payload: bytes) -> tuple[str, float | None]:
    """Return an error's detail, and the wait that it asks for."""
    try:
        body, _ = decoded(payload, msgspec.json.decode, "an error")
    except Unreadable:
        body = None if payload.lstrip().startswith(b"<") else payload.decode(errors="replace")  # A gateway's page.
    detail = error_message(body) or excerpt(body) or "no detail given"
    wait = _problem_in(body).get("retry_after") if isinstance(body, dict) else None
    if isinstance(wait, int | float) and 0 <= wait <= WAIT_SECONDS_MAX:
        return detail, wait
    hint = _WAIT_HINT.search(detail)
    return detail, float(hint[1]) if hint else None
