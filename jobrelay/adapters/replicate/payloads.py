"""Replicate's JSON: predictions and errors. Pure."""

import contextlib
import re
from datetime import UTC, datetime, timedelta
from typing import Any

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
# An escaped backslash, a surrogate pair, or half of one, as a model that cuts its text mid-character leaves.
_ESCAPE = re.compile(rb"(\\\\|\\ud[89ab]..\\ud[c-f]..)|\\ud[89a-f]..", re.IGNORECASE)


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
    return _ESCAPE.sub(lambda escape: escape[1] or b"\\ufffd", payload) if b"\\u" in payload else payload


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
    """The predictions of a list reply, and the URL of the next page."""
    try:
        page = msgspec.json.decode(_mend(payload), type=_Page)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Unreadable(f"It is not a list of predictions: {error}.") from None
    return [parse_prediction(bytes(item)) for item in page.results], page.next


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
