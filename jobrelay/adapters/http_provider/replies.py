"""Pure functions that read an HTTP provider's JSON by the paths in its settings."""

from contextlib import suppress
from typing import Any

import msgspec
from msgspec import UNSET, Raw, Struct
from msgspec.structs import replace

from jobrelay.adapters import payloads
from jobrelay.adapters.http_provider.templates import Values, as_text, filled
from jobrelay.adapters.outputs import replace_at
from jobrelay.adapters.types import Record, Unreadable
from jobrelay.schemas.identity import same_json
from jobrelay.schemas.observation import Observation
from jobrelay.schemas.paths import matches, select
from jobrelay.schemas.states import is_end
from jobrelay.schemas.text import JsonText, parse_exactly
from jobrelay.settings.http_provider import Action, ConfirmCall, FindCall


class Asked(Struct, omit_defaults=True):
    """Records which call a reply answered, so that a replay can read the reply as it was read the first time."""

    model: str
    id: str
    call: str  # create, status or confirm


def enveloped(asked: Asked, reply: Any) -> bytes:
    return msgspec.json.encode({"jobrelay": asked, "reply": reply})


def document_of(body: bytes) -> Any:
    return payloads.decoded(body, parse_exactly, "JSON")[0] if body.strip() else None


def opened(document: Any) -> tuple[Asked, Any] | None:
    """Unpack what `enveloped` wrote. Returns None for a webhook's body, which has no envelope."""
    with suppress(msgspec.ValidationError):
        if isinstance(document, dict) and set(document) == {"jobrelay", "reply"}:
            return msgspec.convert(document["jobrelay"], Asked), document["reply"]
    return None


def text_at(path: str | None, document: Any) -> str | None:
    """Return the first match that is not null, as text."""
    found = matches(path, document) if path else ()
    return next((as_text(value) for _, value in found if value is not None), None)


def observation_of(action: Action, asked: Asked, reply: Any) -> Observation:
    seen, paths = Observation(payloads.checked_id(asked.id), "accepted", "queued"), action.reply
    if asked.call == "confirm":
        if reply is None:
            return replace(seen, status="unconfirmed", state="running", unconfirmed=True)
        return replace(seen, status="confirmed", state="completed", output=_json_at(paths.output, reply))
    status = payloads.label(text_at(paths.status, reply))
    if action.confirm:
        return replace(seen, partial=True)
    if status is None:
        if asked.call == "create":
            return seen
        raise Unreadable(f"It has nothing at reply.status ({paths.status}).")
    state = action.state_of(status)
    output = _json_at(paths.output, reply) if is_end(state) else None
    if state != "completed" and paths.output == "$":
        output = None  # The whole reply is the output only where there is a result.
    said = filter(None, (text_at(path, reply) for path in paths.error))
    return replace(
        seen,
        status=status,
        state=state,
        output=output,
        partial=state == "completed" and output is None,
        error=payloads.message(": ".join(said)) if state == "failed" else None,
    )


def _json_at(path: str, document: Any) -> JsonText | None:
    value = select(path, document)
    return None if value is UNSET else payloads.output_text(Raw(msgspec.json.encode(value)))


def input_of(action: Action, reply: Any) -> Raw | None:
    echoed = _json_at(action.reply.input, reply) if action.reply.input else None
    return Raw(echoed) if echoed else None


def without_input(action: Action, reply: Any) -> Any:
    for place, _ in matches(action.reply.input, reply) if action.reply.input else ():
        reply = replace_at(reply, place, None)
    return reply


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
