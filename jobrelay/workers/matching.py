"""Whether a provider's record is of one of our creates: by the name that it carries, or else by its input. Pure."""

import re
from typing import Any

import msgspec

from jobrelay.adapters.types import Record
from jobrelay.net.links import without_links
from jobrelay.net.tokens import WebhookTokens, token_in
from jobrelay.schemas.identity import same_json
from jobrelay.schemas.names import read_reference, reference
from jobrelay.schemas.records import Operation
from jobrelay.schemas.text import JsonText

# A provider may replace a file or a link when it echoes an input, and it may redact a secret.
_REPLACEABLE = re.compile(r"data:.*|https?://.*|[!-~]{16,}", re.DOTALL)
_REDACTED = re.compile(r"[*•]{3}|redacted|truncated", re.IGNORECASE)
_CUT_CHARS_MIN = 100


def names(record: Record, create: Operation, tokens: WebhookTokens) -> bool | None:
    """Whether the record's reference or webhook URL is this attempt's. None if that cannot be told."""
    if record.reference is not None:
        return record.reference == reference(create.job_id, create.attempt)
    if not record.webhook_url:
        return None
    token = token_in(record.webhook_url)
    if token is None or not token.startswith(f"{create.job_id}.{create.attempt}."):
        return False
    # A token that does not verify may be from an earlier `secret_key`. That makes a candidate, never proof.
    return True if tokens.read(create.provider, token) else None


def may_be_of(record: Record, create: Operation, job_input: JsonText | None, tokens: WebhookTokens) -> bool:
    """Whether the record could be a bill for this create, or for a later attempt that a restored ledger forgot."""
    if (is_named := names(record, create, tokens)) is None:
        return not has_other_input(record, job_input)
    job_id, attempt = _claimed_name(record) or ("", 0)
    return is_named or (job_id == create.job_id and attempt > create.attempt)


def _claimed_name(record: Record) -> tuple[str, int] | None:
    if token := token_in(record.webhook_url):
        job_id, attempt, _ = token.split(".")
        return job_id, int(attempt)
    return read_reference(record.reference or "")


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
        return not (_REPLACEABLE.fullmatch(sent) or _REDACTED.search(echoed) or _is_same_text(echoed, sent))
    # A seed of -1 or 0 asks the provider to choose one, and a huge one may be rounded.
    return type(echoed) is type(sent) is int and 0 < sent < 2**53 and echoed != sent


def _is_same_text(echoed: str, sent: str) -> bool:
    """A long text may be echoed in part, and any text with other spacing."""
    echoed, sent = " ".join(echoed.split()), " ".join(sent.split())
    is_cut = len(echoed) >= _CUT_CHARS_MIN or echoed.endswith(("...", "…")) or not echoed
    return sent.startswith(echoed.rstrip(".…")) if is_cut else echoed == sent
