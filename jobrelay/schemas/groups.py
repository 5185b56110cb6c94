"""Groups of jobs, and the records of the `groups` and `group-transitions` topics."""

import hashlib
from datetime import datetime
from typing import Literal

import msgspec
from msgspec import Struct

from jobrelay.schemas.events import Outgoing
from jobrelay.schemas.observation import SCHEMA_VERSION
from jobrelay.schemas.requests import CallbackUrl
from jobrelay.schemas.states import State
from jobrelay.schemas.views import Cost

ENDED = "jobrelay.group.ended"


def group_key(tenant: str, name: str) -> str:
    """No tenant's name and no job's id holds a slash."""
    return f"{tenant}/{name}"


def group_event_id(key: str) -> str:
    return f"evt_group_{hashlib.sha256(key.encode()).hexdigest()[:32]}"


class CloseRequest(Struct, forbid_unknown_fields=True):
    callback_url: CallbackUrl | None = None


class Group(Struct, kw_only=True):
    group: str
    tenant: str
    jobs: int
    states: dict[State, int]
    cost: Cost | None  # Of its ended jobs. None if the cost of any of them is unknown.
    closed_at: datetime | None
    ended_at: datetime | None
    callback: str | None = None  # How the latest try of its callback went.


class GroupEnd(Struct, kw_only=True):
    """A CloudEvents 1.0 event. A closed group has exactly one, once all of its jobs have ended."""

    specversion: Literal["1.0"] = "1.0"
    id: str
    source: str = "urn:jobrelay"
    type: str = ENDED
    subject: str
    time: datetime
    datacontenttype: str = "application/json"
    schemaversion: int = SCHEMA_VERSION
    data: Group


class GroupTransition(Struct, kw_only=True):
    """A group was closed, or has ended. A recovery reads these."""

    schema_version: int = SCHEMA_VERSION
    tenant: str
    name: str
    closed_at: datetime
    ended_at: datetime | None = None
    event: str | None = None  # Its `GroupEnd`, as it was published.
    sealed_callback_url: str | None = None

    @property
    def key(self) -> str:
        return group_key(self.tenant, self.name)

    def outgoing(self) -> list[Outgoing]:
        kind = ENDED if self.event else "jobrelay.group.closed"
        events = [Outgoing("group-transitions", self.key, self.tenant, kind, msgspec.json.encode(self))]
        return [*events, Outgoing("groups", self.key, self.tenant, kind, self.event.encode())] if self.event else events
