"""Text and JSON that came from outside, made safe to store without changing its meaning."""

import json
import math
import re
from contextlib import suppress
from itertools import accumulate
from typing import Any

import msgspec

# JSON is kept as text, because parsing and writing it again would round numbers, and jsonb refuses NUL characters.
JsonText = str

MESSAGE_CHARS_MAX = 2000
WHOLE_NUMBER_CHARS_MAX = 4300  # Python refuses to read a longer one.

_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # 1 and -1, as signed bytes
_BLOCK_BYTES = 64 * 1024
# This matches half of a surrogate pair, which a model leaves when it cuts its text inside a character.
_HALF_PAIR = re.compile(rb"\\u(?i:d[89ab][0-9a-f]{2}(?!\\ud[c-f])|(?<!\\ud[89ab]..\\u)d[c-f][0-9a-f]{2})")
# This matches everything up to the next run of brackets outside a string.
_NEXT_BRACKETS = re.compile(rb'(?:[^"\[\]{}]++|"[^"]*+"?)*+([\[{]+|[\]}]+|\Z)')

# Floats stay as they were written, so a document survives a round trip unchanged.
_exact = msgspec.json.Decoder(float_hook=msgspec.Raw)
parse_exactly = _exact.decode


def _float(written: str) -> msgspec.Raw | str:
    return written if math.isinf(float(written)) else msgspec.Raw(written)


def _whole_number(written: str) -> int | str:
    return written if len(written) > WHOLE_NUMBER_CHARS_MAX else int(written)


_in_range = msgspec.json.Decoder(float_hook=_float)
_lenient = json.JSONDecoder(parse_float=_float, parse_int=_whole_number, parse_constant=lambda _: None, strict=False)


def parse_leniently(text: JsonText, depth_max: int) -> Any:
    """Parse like `parse_exactly`, but replace a value that cannot be read instead of refusing the document."""
    document = text.encode()
    if not nests_deeper_than(document, depth_max):
        with suppress(msgspec.DecodeError):
            return _in_range.decode(document)
    return parse_mending(document, depth_max)


def parse_mending(document: bytes, depth_max: int) -> Any:
    """Reads what is nearly JSON, slowly. Raises `ValueError` if its structure is broken.

    NaN, Infinity and a value that nests too deep become null. A number too big for other parsers becomes a string.
    Unescaped control characters are accepted.
    """
    document = with_whole_characters(document)
    if nests_deeper_than(document, depth_max):
        return _lenient.decode(_pruned(document, depth_max).decode())
    return _lenient.decode(document.decode())


def with_whole_characters(document: bytes) -> bytes:
    """Replace each broken character with U+FFFD, and remove a byte order mark."""
    mended = bytearray(document)
    for half in _HALF_PAIR.finditer(_masked(document)):
        mended[half.start() : half.end()] = b"\\ufffd"
    return mended.decode("utf-8-sig", "replace").encode()


def _masked(document: bytes) -> bytes:
    """Blank out escaped backslashes and quotes, so that a scan can ignore them. Every byte keeps its offset."""
    return document.replace(b"\\\\", b"__").replace(b'\\"', b"__")


def _pruned(document: bytes, depth_max: int) -> bytearray:
    kept, kept_from, depth = bytearray(), 0, 0
    for found in _NEXT_BRACKETS.finditer(_masked(document)):
        start, end = found.span(1)
        before, depth = depth, depth + (end - start if found[1].startswith((b"[", b"{")) else start - end)
        if before <= depth_max < depth:
            kept += document[kept_from : start + depth_max - before] + b"null"
        elif depth <= depth_max < before:
            kept_from = start + before - depth_max
    if depth:
        raise ValueError("Its brackets do not pair up")
    return kept + document[kept_from:]


def clean_message(text: str, chars_max: int = MESSAGE_CHARS_MAX) -> str:
    """Bound a message for people, and replace what PostgreSQL cannot hold."""
    if len(text) > chars_max:
        text = text[: chars_max - 1] + "…"
    return _UNSTORABLE.sub("\ufffd", text)


def json_text(raw: msgspec.Raw) -> JsonText:
    """Return the same JSON on one line."""
    return msgspec.json.format(bytes(raw), indent=-1).decode()


def nests_deeper_than(document: bytes, depth_max: int) -> bool:
    if document.count(b"[") + document.count(b"{") <= depth_max:
        return False
    # With escapes gone, every quote opens or closes a string.
    structure = (
        document.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_STEPS, _NOT_STRUCTURE).replace(b'""', b"")
    )
    depth = in_string = 0
    # The scan goes in blocks, because splitting millions of strings at once would take gigabytes.
    for start in range(0, len(structure), _BLOCK_BYTES):
        parts = structure[start : start + _BLOCK_BYTES].split(b'"')
        depths = list(accumulate(memoryview(b"".join(parts[in_string::2])).cast("b"), initial=depth))
        if max(depths) > depth_max:
            return True
        depth, in_string = depths[-1], (in_string + len(parts) - 1) % 2
    return False
