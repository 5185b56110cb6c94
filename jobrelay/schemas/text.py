"""Text and JSON that came from outside, made safe to store without changing its meaning."""

import re
from itertools import accumulate

import msgspec

# JSON kept as text. Parsing and writing it again would round numbers, and jsonb refuses \u0000.
JsonText = str

MESSAGE_CHARS_MAX = 2000

_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # 1 and -1, as signed bytes
_BLOCK_BYTES = 64 * 1024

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
    # With escapes gone, every quote opens or closes a string.
    structure = (
        document.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_STEPS, _NOT_STRUCTURE).replace(b'""', b"")
    )
    depth = in_string = 0
    # In blocks, since an object for each of millions of strings would take gigabytes.
    for start in range(0, len(structure), _BLOCK_BYTES):
        parts = structure[start : start + _BLOCK_BYTES].split(b'"')
        depths = list(accumulate(memoryview(b"".join(parts[in_string::2])).cast("b"), initial=depth))
        if max(depths) > depth_max:
            return True
        depth, in_string = depths[-1], (in_string + len(parts) - 1) % 2
    return False
