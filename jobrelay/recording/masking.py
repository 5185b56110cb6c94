"""Takes secrets out of a recording: those in the settings, and those that the exchanges themselves show.

It knows no provider, so it goes by the names of headers, fields and query parameters. A long value that it finds under
such a name is masked wherever else it appears from then on.
"""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from jobrelay.adapters.outputs import values_in
from jobrelay.recording.records import Step
from jobrelay.settings import Settings
from jobrelay.telemetry.redaction import Redactor

MASK = "***"
# A run of base64 this long is a file and no secret. Searching it would take seconds.
INLINE_FILE = re.compile(r"(?<![A-Za-z0-9+/])([A-Za-z0-9+/]{20000,}+)")

_WORDS = (
    "token|secret|password|credentials?|assertion|authorization|signature|cookie|(?:api|access|secret|private)[_-]?key"
)
_SECRET_NAME = re.compile(rf"(?!.*idempotency).*(?:{_WORDS}|key|auth)", re.IGNORECASE)
_FIELD = re.compile(rf'("[\w-]{{0,40}}(?:{_WORDS})"\s*:\s*")((?:[^"\\]++|\\.)++)', re.IGNORECASE)
_PARAMETER = re.compile(
    rf"""((?:^|[?&]|\\u0026)[\w.-]{{0,40}}(?:{_WORDS}|sig|key|jwt|hmac|identity)=)(?:[^&"'\s\\<>]++|\\/)++""",
    re.IGNORECASE,
)
# A shorter value, such as a language model's token, may be an ordinary word.
_DISTINCTIVE = re.compile(r"\S{16,}")


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.fullmatch(name))


class Masker:
    def __init__(self, settings: Settings) -> None:
        self._redact = Redactor(settings)
        self._found: set[str] = set()

    def learn(self, secret: str) -> None:
        credential = secret.rpartition(" ")[2]  # This leaves out a scheme such as `Bearer`.
        if _DISTINCTIVE.fullmatch(credential):
            self._found |= {credential, credential.replace("\\/", "/")}

    def step(self, step: Step) -> Step:
        document = msgspec.to_builtins(step)
        for headers in _headers_in(document):
            for name in filter(is_secret_name, headers):
                self.learn(headers[name])
                headers[name] = MASK
        for _, value in values_in(document):
            for field in _FIELD.finditer(value) if isinstance(value, str) else ():
                self.learn(field[2])
        return msgspec.convert(self.masked(document), Step)

    def masked(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: self.masked(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.masked(item) for item in value]
        if not isinstance(value, str):
            return value
        parts = INLINE_FILE.split(value)
        parts[::2] = map(self._masked_text, parts[::2])
        return "".join(parts)

    def _masked_text(self, text: str) -> str:
        for secret in sorted(self._found, key=len, reverse=True):
            text = text.replace(secret, MASK)
        return _PARAMETER.sub(rf"\1{MASK}", _FIELD.sub(rf"\1{MASK}", self._redact(text)))


def _headers_in(step: dict[str, Any]) -> Iterator[dict[str, str]]:
    for exchange in step.get("exchanges", ()):
        yield from (exchange[side]["headers"] for side in ("request", "reply") if side in exchange)
