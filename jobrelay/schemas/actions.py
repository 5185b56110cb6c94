"""The action log: who paused, resolved, erased or replayed what. Erasure leaves it alone, so it holds no content."""

import getpass
import hashlib
import os
import socket
from datetime import datetime
from typing import Literal

from msgspec import Struct, field

ActionName = Literal[
    "budget.remove",
    "budget.set",
    "callback.resend",
    "callback_secret.rotate",
    "dead_letter.discard",
    "dead_letter.retry",
    "group.close",
    "job.adopt",
    "job.cancel",
    "job.erase",
    "job.poll",
    "job.retry",
    "key.create",
    "key.rename",
    "key.revoke",
    "ledger.recover",
    "link.revoke",
    "provider.adopt",
    "provider.pause",
    "provider.resume",
    "replay.apply",
    "replay.export",
    "replay.republish",
    "replay.to_topic",
    "review.resolve",
    "unmatched.discard",
    "unmatched.retry",
    "upload.erase",
]
Via = Literal["api", "console", "command"]


class Action(Struct, frozen=True):
    """What someone has asked for. It is logged with the change that it makes."""

    action: ActionName
    via: Via
    actor: str | None
    key_id: str | None = None
    tenant: str | None = None
    subject: str | None = None
    details: dict[str, str] = field(default_factory=dict)


class LoggedAction(Struct, kw_only=True):
    """`actor` is the name that the key had then, or `user@host` for a command that needs no key."""

    id: int
    at: datetime
    action: str
    via: Via
    actor: str | None
    key_id: str | None
    tenant: str | None
    subject: str | None
    count: int | None  # How many things it changed. A long command is logged as it starts, and has none.
    details: dict[str, str]


class ActionFilter(Struct, frozen=True, kw_only=True):
    action: ActionName | None = None
    subject: str | None = None
    key_id: str | None = None
    tenant: str | None = None
    since: datetime | None = None
    until: datetime | None = None


def digest(label: str) -> str:
    """Stands for the name of a user, a group or a source, which may be personal data."""
    return f"sha256:{hashlib.sha256(label.encode()).hexdigest()[:16]}"


def as_words(details: dict[str, object]) -> dict[str, str]:
    return {name: str(value) for name, value in details.items() if value is not None}


def by_command(
    action: ActionName, tenant: str | None = None, subject: str | None = None, /, **details: object
) -> Action:
    """A command that reaches the servers directly has no key, so it is known by its user and its machine."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        user = str(os.getuid())
    return Action(action, "command", f"{user}@{socket.gethostname()}", None, tenant, subject, as_words(details))
