"""Takes secrets out of text for a log or an error's body."""

import json
import re
from collections.abc import Iterator
from urllib.parse import quote, unquote

from pydantic import BaseModel, SecretStr

from jobrelay.net.tokens import without_issued_secrets
from jobrelay.settings import Settings

# A shorter secret may be an ordinary word, and hiding that word everywhere would give it away.
SECRET_CHARS_MIN = 8

_URL_PASSWORD = re.compile(r"(?<=://)([^:/@\s]*):([^@\s]+)@")
# This finds a password in a connection string, or the credential in a header's value.
_INNER = re.compile(r"password\s*=\s*'((?:\\.|[^'])*)'|password\s*=\s*([^\s&]+)|^(?:Bearer|Basic) (.+)")


class Redactor:
    def __init__(self, *settings: Settings) -> None:
        secrets = {part for secret in _secrets_in(settings) for part in _parts(secret) if len(part) >= SECRET_CHARS_MIN}
        # The longest are replaced first, because one secret may contain another.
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
    """Return the secret as it is, and as it looks when escaped for JSON, a `repr` or a URL."""
    raw = secret.encode(errors="backslashreplace")
    quoted = (json.dumps(secret), json.dumps(secret, ensure_ascii=False), repr(secret), repr(raw)[1:])
    return {secret, quote(raw), quote(raw, safe=""), *(text[1:-1] for text in quoted)}
