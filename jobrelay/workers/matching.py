"""Whether a provider's record is of one of our creates: by the name that it carries, or else by its input. Pure."""

from typing import Any

import msgspec

from jobrelay.adapters.types import Record
from jobrelay.net.links import without_links
from jobrelay.net.tokens import WebhookTokens, token_in
from jobrelay.schemas.identity import same_json
from jobrelay.schemas.names import reference
from jobrelay.schemas.records import Operation
from jobrelay.schemas.text import JsonText

# A provider may cut a long text short when it echoes it.
_COMPARED_CHARS = 200


def names(record: Record, create: Operation, tokens: WebhookTokens) -> bool | None:
    """Whether the record's reference or webhook URL is this attempt's. None if that cannot be told."""
    if record.reference is not None:
        return record.reference == reference(create.job_id, create.attempt)
    if record.webhook_url is None:
        return None
    token = token_in(record.webhook_url)
    if token is None or not token.startswith(f"{create.job_id}.{create.attempt}."):
        return False
    # A token that does not verify may be from an earlier `secret_key`. That makes a candidate, never proof.
    return True if tokens.read(create.provider, token) else None


def has_same_input(record: Record, job_input: JsonText | None) -> bool:
    return bool(record.input and job_input and same_json(without_links(bytes(record.input)), job_input))


def has_other_input(record: Record, job_input: JsonText | None) -> bool:
    """Whether the record's input plainly differs from the job's.

    A provider may add defaults, drop unknown fields, change a value's type and replace files, so only a field that both
    have, with another plain value, counts. Taking our own create for a stranger's would pay for it twice.
    """
    if record.input is None or job_input is None:
        return False
    try:
        return _differs(msgspec.json.decode(without_links(bytes(record.input))), msgspec.json.decode(job_input))
    except (msgspec.DecodeError, RecursionError):
        return False


def _differs(echoed: Any, sent: Any) -> bool:
    if isinstance(echoed, dict) and isinstance(sent, dict):
        return any(_differs(echoed[name], sent[name]) for name in echoed.keys() & sent.keys())
    if isinstance(echoed, list) and isinstance(sent, list):
        return any(map(_differs, echoed, sent))
    if isinstance(echoed, str) and isinstance(sent, str):
        is_file = sent.startswith("data:") or (len(sent) > _COMPARED_CHARS and " " not in sent)
        return not is_file and echoed.strip()[:_COMPARED_CHARS] != sent.strip()[:_COMPARED_CHARS]
    # A seed of -1 or 0 asks the provider to choose one, and a huge one may be rounded.
    return type(echoed) is type(sent) is int and 0 < sent < 2**53 and echoed != sent
