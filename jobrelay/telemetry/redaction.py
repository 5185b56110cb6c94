"""Takes secrets out of text for a log or an error's body."""

import json
import re
from collections.abc import Iterator
from urllib.parse import quote, unquote

from pydantic import BaseModel, SecretStr

from jobrelay.net.tokens import without_issued_secrets
from jobrelay.settings import Settings

# Hiding a shorter one would show where it is an ordinary word.
SECRET_CHARS_MIN = 8

_URL_PASSWORD = re.compile(r"(?<=://)([^:/@\s]*):([^@\s]+)@")
# A password in a connection string, and the credential in a header's value.
_INNER = re.compile(r"password\s*=\s*'((?:\\.|[^'])*)'|password\s*=\s*([^\s&]+)|^(?:Bearer|Basic) (.+)")


class Redactor:
    def __init__(self, settings: Settings) -> None:
        secrets = {part for secret in _secrets_in(settings) for part in _parts(secret) if len(part) >= SECRET_CHARS_MIN}
        # Longest first, since one may hold another.
        self._spellings = sorted({it for secret in secrets for it in _spellings(secret)}, key=len, reverse=True)

    def __call__(self, text: str) -> str:
        for spelling in self._spellings:
            text = text.replace(spelling, "***")
        return _URL_PASSWORD.sub(r"\1:***@", without_issued_secrets(text))


def _secrets_in(value: object) -> Iterator[str]:
    if isinstance(value, SecretStr):
        yield value.get_secret_value()
    elif isinstance(value, BaseModel):
        yield from _secrets_in(dict(value))
    elif isinstance(value, dict):
        yield from _secrets_in(tuple(value.values()))
    elif isinstance(value, tuple | list | set | frozenset):
        for item in value:
            yield from _secrets_in(item)


def _parts(secret: str) -> list[str]:
    inner = [it[2] for it in _URL_PASSWORD.finditer(secret)] + ["".join(it) for it in _INNER.findall(secret)]
    return [secret, *inner, *map(unquote, inner)]


def _spellings(secret: str) -> set[str]:
    """As it is, and as it looks inside JSON, a `repr` or a URL that a message quotes."""
    raw = secret.encode(errors="backslashreplace")
    quoted = (json.dumps(secret), json.dumps(secret, ensure_ascii=False), repr(secret), repr(raw)[1:])
    return {secret, quote(raw), quote(raw, safe=""), *(text[1:-1] for text in quoted)}
