"""Values that a provider's own JSON library may write, and that a strict parser refuses."""

import json
from datetime import UTC, datetime

START = datetime(2030, 1, 1, tzinfo=UTC)
# Each as it is sent, and as it is kept two levels above the deepest that is allowed.
ODD_VALUES = {
    "nan": (b"NaN", None),
    "infinity": (b"Infinity", None),
    "minus infinity": (b"-Infinity", None),
    "out of range": (b"1e999", "1e999"),
    "thousands of digits": (b"9" * 5000, "9" * 5000),
    "cut character": (b'"caf\xc3"', "caf\ufffd"),
    "latin-1": (b'"\xe9t\xe9"', "\ufffdt\ufffd"),
    "half a pair": (b'"\\ud83d"', "\ufffd"),
    "control characters": (b'"\x1b[0m\n\x00"', "\x1b[0m\n\x00"),
    "deep": (b"[" * 150 + b"]" * 150, [[None]]),
    "deeper than a parser goes": (b"[" * 5000 + b"]" * 5000, [[None]]),
}


def with_odd(document, odd):
    """The document as JSON, with these bytes for each "ODD"."""
    return json.dumps(document).encode().replace(b'"ODD"', odd)
