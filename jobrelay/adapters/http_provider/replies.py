"""Pure functions that read an HTTP provider's JSON by the paths in its settings."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import UNSET, Raw, Struct

from jobrelay.adapters import payloads
from jobrelay.adapters.http_provider.templates import Values, as_text, filled
from jobrelay.adapters.outputs import replace_at
from jobrelay.adapters.types import Record, Unreadable
from jobrelay.schemas.identity import same_json
from jobrelay.schemas.observation import Observation
from jobrelay.schemas.paths import matches, select
from jobrelay.schemas.text import JsonText, parse_exactly
from jobrelay.settings.http_provider import Action, ConfirmCall, FindCall

_AMOUNT = re.compile(r"(0|[1-9]\d{0,17})(\.\d{1,30})?([eE]-\d{1,2})?", re.ASCII)


class Asked(Struct, omit_defaults=True):
    """Records which call a reply answered, so that a replay can read the reply as it was read the first time."""

    model: str
    id: str
    call: str  # create, status, cancel or confirm
    http: int = 200
    result_http: int | None = None  # This is set if the result call was made too.
    download: str | None = None  # The URL of the download call.


class Envelope(Struct, omit_defaults=True, forbid_unknown_fields=True):
    asked: Asked = msgspec.field(name="jobrelay")
    reply: Any
    result: Any = None


def enveloped(asked: Asked, reply: Any, result: Any = None) -> bytes:
    return msgspec.json.encode(Envelope(asked, reply, result))


def opened(document: Any) -> Envelope | None:
    """Returns None for a webhook's body, which has no envelope."""
    with suppress(msgspec.ValidationError):
        return msgspec.convert(document, Envelope)
    return None


def document_of(body: bytes) -> Any:
    return payloads.decoded(body, parse_exactly, "JSON")[0] if body.strip() else None


def unembedded(paths: Iterable[str], document: Any) -> Any:
    """Parse, in place, the JSON that a reply holds inside strings."""
    for path in paths:
        for place, text in matches(path, document):
            with suppress(Unreadable):
                document = replace_at(document, place, document_of(text.encode())) if type(text) is str else document
    return document


def without(paths: Iterable[str | None], document: Any) -> Any:
    """Set these places to null, in place."""
    for path in filter(None, paths):
        for place, _ in reversed(matches(path, document)):
            document = replace_at(document, place, None)
    return document


def text_at(path: str | None, document: Any) -> str | None:
    """Return the first match that is not null, as text."""
    found = matches(path, document) if path else ()
    return next((as_text(value) for _, value in found if value is not None), None)


def texts_at(paths: Iterable[str], document: Any) -> list[str]:
    """Return every match that is not empty, as text."""
    return [as_text(value) for path in paths for _, value in matches(path, document) if value]


def amount_at(path: str | None, document: Any) -> str | None:
    """Return a number that is not negative, as it was written. It may come as text."""
    text = text_at(path, document)
    return text if text and _AMOUNT.fullmatch(text) else None


def usage_at(paths: Iterable[str], document: Any) -> dict[str, Any]:
    """An object gives its fields, and any other value goes under the name that it has in the reply."""
    usage: dict[str, Any] = {}
    for path in paths:
        for place, value in matches(path, document):
            name = next((step for step in reversed(place) if isinstance(step, str)), "usage")
            usage |= value if isinstance(value, dict) else {name: value}
    return {
        name: Raw(value) if isinstance(value, str) and _AMOUNT.fullmatch(value) else value
        for name, value in usage.items()
        if value not in (None, "")
    }


def json_of(value: Any) -> JsonText | None:
    return None if value is UNSET else payloads.output_text(Raw(msgspec.json.encode(value)))


def input_of(action: Action, reply: Any) -> Raw | None:
    echoed = json_of(select(action.reply.input, reply)) if action.reply.input else None
    return Raw(echoed) if echoed else None


def items_of(call: ConfirmCall, document: Any) -> list[Any]:
    found = [value for _, value in matches(call.items, document)]
    return found[0] if len(found) == 1 and isinstance(found[0], list) else found


def fits(call: ConfirmCall, item: Any, values: Values) -> bool:
    """Whether the item fits `match`. A rule whose placeholder has no value is skipped: the write did not set it."""
    wanted = filled(call.match, values)
    found = {path: select(path, item) for path in wanted}
    return all(found[path] is not UNSET and _same(found[path], value) for path, value in wanted.items())


def _same(found: Any, wanted: Any) -> bool:
    """An id may be a number in one reply and text in the next."""
    return as_text(found) == as_text(wanted) or same_json(msgspec.json.encode(found), msgspec.json.encode(wanted))


def listed(action: Action, call: FindCall, document: Any, values: Values) -> list[Record]:
    records = []
    for item in items_of(call, document):
        reference = (text_at(call.reference, item) or "") if call.reference else None
        provider_job_id = text_at(call.id or action.reply.id, item) or (reference if action.confirm else None)
        if provider_job_id and (reference or fits(call, item, values)):
            created_at = payloads.moment(select(call.created_at, item)) if call.created_at else None
            with suppress(Unreadable):
                seen = Observation(payloads.checked_id(provider_job_id), "listed")
                records.append(Record(seen, b"", None, input_of(action, item), created_at, reference))
    return records
