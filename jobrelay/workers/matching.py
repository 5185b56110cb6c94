"""Whether a provider's record is of one of our creates: by the name that it carries, or else by its input. Pure."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, Generic, TypeVar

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
_INDEXED_CHARS = 90

Item = TypeVar("Item")


def names(record: Record, create: Operation, tokens: WebhookTokens) -> bool | None:
    """Whether the record's reference or webhook URL is this attempt's. None if that cannot be told."""
    if record.reference is not None:
        return record.reference == reference(create.job_id, create.attempt)
    if not record.webhook_url:
        return None
    token = token_in(record.webhook_url)
    if token is None or not token.startswith(f"{create.job_id}.{create.attempt}."):
        return False
    # A token that does not verify may be from a secret key that was dropped. That makes a candidate, never proof.
    return True if tokens.read(create.provider, token) else None


def may_be_of(record: Record, create: Operation, job_input: JsonText | None, tokens: WebhookTokens) -> bool:
    """Whether the record could be a bill for this create, or for a later attempt that a restored ledger forgot."""
    if (is_named := names(record, create, tokens)) is None:
        return not has_other_input(record, job_input)
    job_id, attempt = claimed_name(record) or ("", 0)
    return is_named or (job_id == create.job_id and attempt > create.attempt)


def claimed_name(record: Record) -> tuple[str, int] | None:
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


class InputIndex(Generic[Item]):
    """Narrows many creates to those that a record may be of, by one text in each input, so that none is missed."""

    def __init__(self, items: Iterable[tuple[Item, JsonText | None]]) -> None:
        self._all: list[Item] = []
        self._without_text: list[Item] = []
        self._by_text: dict[str, dict[str, list[Item]]] = {}  # By a field's name, and then by how its text starts.
        for item, job_input in items:
            self._all.append(item)
            texts = {name: it for name, it in _texts(job_input).items() if not _REPLACEABLE.fullmatch(it)}
            if not texts:
                self._without_text.append(item)
                continue
            name = max(texts, key=lambda it: len(texts[it]))
            self._by_text.setdefault(name, {}).setdefault(_plain(texts[name])[:_INDEXED_CHARS], []).append(item)

    def narrowed(self, record: Record) -> Iterator[Item]:
        if record.reference is not None or record.webhook_url or record.input is None:
            yield from self._all  # A name decides whatever the input is.
            return
        yield from self._without_text
        echoed = _texts(without_links(bytes(record.input)))
        for name, by_start in self._by_text.items():
            text = _plain(echoed.get(name, ""))
            if _REDACTED.search(text) or (_is_cut(text) and len(text.rstrip(".…")) < _INDEXED_CHARS):
                yield from chain.from_iterable(by_start.values())
            else:
                yield from by_start.get(text[:_INDEXED_CHARS], ())


def _texts(job_input: bytes | str | None) -> dict[str, str]:
    try:
        fields = msgspec.json.decode(job_input or "{}", type=dict)
    except (msgspec.DecodeError, RecursionError):
        return {}
    return {name: value for name, value in fields.items() if isinstance(value, str)}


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
    echoed, sent = _plain(echoed), _plain(sent)
    return sent.startswith(echoed.rstrip(".…")) if _is_cut(echoed) else echoed == sent


def _plain(text: str) -> str:
    return " ".join(text.split())


def _is_cut(echoed: str) -> bool:
    return len(echoed) >= _CUT_CHARS_MIN or echoed.endswith(("...", "…")) or not echoed
