"""Cuts long text for a reader. It comes after masking, because a cut secret would no longer be recognized."""

import re

from jobrelay.schemas.text import clean_message

_LONG_STRING = re.compile(r'("(?:[^"\\]|\\.){0,160}+)((?:[^"\\]++|\\.)*+)"?')


def shortened(text: str, chars_max: int) -> str:
    """Cut each long JSON string first, so that an inline file does not hide the fields after it."""
    if len(text) > chars_max and text.lstrip().startswith(("{", "[")):
        text = _LONG_STRING.sub(lambda string: f'{string[1]}{"…" if string[2] else ""}"', text)
    return clean_message(text, chars_max)
