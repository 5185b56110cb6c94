"""Replicate's JSON: predictions and errors. Pure."""

import contextlib
import re
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import urlsplit

import msgspec
from msgspec import Raw, Struct

from jobrelay.adapters.base import NotJson, Record, Unreadable
from jobrelay.runtime.tokens import scrub_text
from jobrelay.schemas.names import PROVIDER_JOB_ID_PATTERN
from jobrelay.schemas.observation import Observation
from jobrelay.schemas.states import State, is_end
from jobrelay.schemas.text import clean_message, json_text

STATES: dict[str, State] = {
    "starting": "queued",
    "processing": "running",
    "succeeded": "completed",
    "failed": "failed",
    "canceled": "canceled",
    "aborted": "failed",
}

# Whether the hour counts from creation or from the end is not documented, so take the earlier.
RETENTION = timedelta(hours=1)

_NULL = Raw(b"null")
_ID = re.compile(PROVIDER_JOB_ID_PATTERN)
_RESETS_IN = re.compile(r"resets in ~?(\d+)s")
# Half of a surrogate pair, as a model that cuts its text mid-character leaves.
_HALF_PAIR = re.compile(rb"\\u(?i:d[89ab][0-9a-f]{2}(?!\\ud[c-f])|(?<!\\ud[89ab]..\\u)d[c-f][0-9a-f]{2})")


class _Prediction(Struct, gc=False):
    """Only `id` and `status` are typed: an odd value elsewhere must not cost a paid result."""

    id: str
    status: str
    model: Any = None
    input: Raw = _NULL
    output: Raw = _NULL
    error: Any = None
    data_removed: Any = False
    webhook: Any = None
    created_at: Any = None


class _Page(Struct):
    results: list[Raw]
    next: str | None = None


_decode_prediction = msgspec.json.Decoder(_Prediction).decode


def _mend(payload: bytes) -> bytes:
    if b"\\ud" not in payload and b"\\uD" not in payload:
        return payload
    mended = bytearray(payload)
    # An escaped backslash starts no escape, so it is masked for the search.
    for half in _HALF_PAIR.finditer(payload.replace(b"\\\\", b"__")):
        mended[half.start() : half.end()] = b"\\ufffd"
    return bytes(mended)


def parse_prediction(payload: bytes) -> Record:
    try:
        if not payload.isascii():
            payload.decode()
        payload = _mend(payload)
        prediction = _decode_prediction(payload)
    except msgspec.ValidationError as error:
        raise Unreadable(f"It is not a prediction: {error}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise NotJson(f"It is not valid JSON: {error}.") from None
    if not _ID.fullmatch(prediction.id) or not prediction.id.strip("."):
        raise Unreadable("Its id is not 1 to 256 printable ASCII characters.")
    state = STATES.get(prediction.status)
    has_output = is_end(state) and prediction.output != _NULL
    removed = prediction.data_removed is True and not has_output
    created_at = _time(prediction.created_at)
    observation = Observation(
        provider_job_id=prediction.id,
        status=clean_message(prediction.status, 100),
        state=state,
        model=clean_message(prediction.model, 255) if isinstance(prediction.model, str) else None,
        output=scrub_text(json_text(prediction.output)) if has_output else None,
        expires_at=created_at + RETENTION if created_at and has_output else None,
        output_removed=removed,
        partial=state == "completed" and not has_output and not removed,
        error=_error_text(prediction),
    )
    webhook_url = prediction.webhook if isinstance(prediction.webhook, str) else None
    job_input = None if prediction.input == _NULL else prediction.input
    return Record(observation, payload, webhook_url, job_input, created_at)


def _time(text: Any) -> datetime | None:
    try:
        moment = datetime.fromisoformat(text)
    except (TypeError, ValueError):
        return None
    if not 1970 < moment.year < 9999:
        return None
    return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


def _error_text(prediction: _Prediction) -> str | None:
    if prediction.error:
        return _as_message(prediction.error)
    return "Replicate ended the prediction before it started." if prediction.status == "aborted" else None


def _as_message(value: Any) -> str:
    text = value if isinstance(value, str) else msgspec.json.encode(value).decode()
    return clean_message(scrub_text(text).strip())


def without_inputs(payload: bytes) -> bytes:
    fields = msgspec.json.decode(payload, type=dict[str, Raw])
    return msgspec.json.encode({name: value for name, value in fields.items() if name not in ("input", "logs")})


def parse_page(payload: bytes) -> tuple[list[Record], str | None]:
    """The predictions of a list reply, and the query of the next page: no reply can send the key elsewhere."""
    try:
        page = msgspec.json.decode(_mend(payload), type=_Page)
        next_query = urlsplit(page.next).query if page.next else None
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise Unreadable(f"It is not a list of predictions: {error}.") from None
    return [parse_prediction(bytes(item)) for item in page.results], next_query


def parse_error(payload: bytes) -> tuple[str, float | None]:
    """An error's detail, and the wait that it asks for."""
    problem: dict[str, Any] = {}
    with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        problem = msgspec.json.decode(payload, type=dict[str, Any])
    detail = _as_message(problem.get("detail") or problem.get("title") or "no detail given")
    if isinstance(wait := problem.get("retry_after"), int | float):
        return detail, wait
    hint = _RESETS_IN.search(detail)
    return detail, float(hint[1]) if hint else None
