"""Text and JSON that came from outside, made safe to store without changing its meaning."""

import re
from itertools import accumulate

import msgspec

# JSON kept as text. Parsing and writing it again would round numbers, and jsonb refuses \u0000.
JsonText = str

MESSAGE_CHARS_MAX = 2000

_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")
_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))

# Floats stay as they were written, so a document survives a round trip unchanged.
_exact = msgspec.json.Decoder(float_hook=msgspec.Raw)
parse_exactly = _exact.decode


def clean_message(text: str, chars_max: int = MESSAGE_CHARS_MAX) -> str:
    """Bound a message for people, and replace what PostgreSQL cannot hold."""
    if len(text) > chars_max:
        text = text[: chars_max - 1] + "…"
    return _UNSTORABLE.sub("\ufffd", text)


def json_text(raw: msgspec.Raw) -> JsonText:
    """The same JSON on one line."""
    return msgspec.json.format(bytes(raw), indent=-1).decode()


def nests_deeper_than(document: bytes, depth_max: int) -> bool:
    if document.count(b"[") + document.count(b"{") <= depth_max:
        return False
    brackets = _JSON_STRING.sub(b"", document).translate(None, _NOT_BRACKETS)
    return any(depth > depth_max for depth in accumulate(1 if byte in b"[{" else -1 for byte in brackets))
