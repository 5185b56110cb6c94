"""Lets a key or an id be found in JSON without parsing it, however its characters are escaped."""

import re

# Digits, letters, `_` and `-`. JSON inside a string has more than one backslash.
_ESCAPED = re.compile(rb"\\\\{0,7}u00(3[0-9]|[46][1-9a-fA-F]|[57][0-9aA]|5[fF]|2[dD])")


def with_plain_words(json: bytes) -> bytes:
    return _ESCAPED.sub(lambda escape: bytes([int(escape[1], 16)]), json) if b"\\" in json else json
