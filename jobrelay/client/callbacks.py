"""Checks that a callback comes from jobrelay, and reads its event."""

import time
from collections.abc import Iterable
from typing import Protocol

import msgspec

from jobrelay.schemas.errors import JobrelayError, SettingsError
from jobrelay.schemas.events import Completion
from jobrelay.schemas.groups import ENDED, GroupEnd
from jobrelay.schemas.signing import HEADERS, is_signed, signing_key

AGE_SECONDS_MAX = 300


class InvalidCallback(JobrelayError):
    """The request is not a fresh callback signed with this secret. Answer 401, and do not act on it."""


class Headers(Protocol):
    """A `dict`, or the request's headers as a web framework gives them."""

    def items(self) -> Iterable[tuple[str, str]]: ...


class _Typed(msgspec.Struct):
    type: str


def verify_callback(secret: str, headers: Headers, body: bytes | str) -> Completion | GroupEnd:
    """The end of a job or a group. `body` is the request's own, unparsed. Raises `InvalidCallback`."""
    if not isinstance(body, bytes | bytearray | str):
        raise TypeError(f"`body` must be the request's bytes, since those are signed, and not a {type(body).__name__}.")
    try:
        key = signing_key(secret.strip())
    except ValueError:
        raise SettingsError("The secret must be the whsec_ value that GET /v1/callback-secret gives.") from None
    sent = {_bytes(name.lower()): _bytes(value) for name, value in headers.items()}
    for name in HEADERS:
        if not sent.get(name.encode()):
            raise InvalidCallback(f"The header {name} is missing.")
    content = _bytes(body) if isinstance(body, str) else body
    if not is_signed([key], sent, content):
        raise InvalidCallback("The signature does not match. The secret is another tenant's, or the body was changed.")
    timestamp = sent[b"webhook-timestamp"]
    if not timestamp.isdigit() or abs(time.time() - float(timestamp)) > AGE_SECONDS_MAX:
        raise InvalidCallback(f"It was signed over {AGE_SECONDS_MAX} seconds from this machine's time.")
    try:
        if msgspec.json.decode(content, type=_Typed).type == ENDED:
            return msgspec.json.decode(content, type=GroupEnd)
        return msgspec.json.decode(content, type=Completion)
    except msgspec.DecodeError as error:
        raise InvalidCallback(f"It is signed, but is not the end of a job or a group: {error}.") from None


def _bytes(text: str) -> bytes:
    return text.encode(errors="replace")
