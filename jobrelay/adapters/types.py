"""What an adapter is given, and what it answers or raises."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from datetime import datetime
from typing import Literal

from msgspec import Raw, Struct, field

from jobrelay.net.http import CallFailed
from jobrelay.schemas.errors import JobrelayError
from jobrelay.schemas.observation import Observation
from jobrelay.schemas.text import JsonText


class Unreadable(JobrelayError):
    """A payload is not a record of one of this provider's jobs."""


class NotJson(Unreadable):
    pass


class AboutNoJob(Unreadable):
    """An account-wide webhook about something else, which is no fault."""


class Rejected(CallFailed):
    """A documented refusal of this request. Nothing was created, and sending it again would not help."""

    may_be_gateways = False  # It is not in the provider's own format, so something in front of it may have refused.


class NoSuchJob(Rejected):
    pass


class NotNow(CallFailed):
    """A documented refusal of the whole account: throttled, out of credit, a bad key. Nothing was created."""

    def __init__(self, reason: str, retry_after_seconds: float | None = None, *, is_throttle: bool = False) -> None:
        super().__init__(reason)
        self.is_throttle = is_throttle  # Where the provider limits each model by itself, only this one is refused.
        self.retry_after_seconds = retry_after_seconds


class InputFile(Struct, frozen=True):
    name: str
    content_type: str
    size: int
    chunks: Callable[[], AsyncIterator[bytes]]


class Order(Struct, frozen=True, gc=False):
    """One attempt to create a job."""

    model: str
    input: JsonText  # Each of our files is a link in it.
    reference: str
    webhook_url: str | None = None
    files: Mapping[str, InputFile] = field(default_factory=dict)  # By link, for a provider that takes the bytes.
    wants_live: bool = False  # Someone wants a webhook whenever the output or the logs grow.


class ProviderJob(Struct, frozen=True):
    id: str
    model: str
    handle: str | None = None
    reference: str = ""
    load_input: Callable[[], Awaitable[JsonText | None]] | None = None


class Record(Struct, frozen=True, gc=False):
    """A provider's description of one job. `parse` must read `payload` as this record again."""

    observation: Observation
    payload: bytes
    webhook_url: str | None = None
    input: Raw | None = None
    created_at: datetime | None = None
    reference: str | None = None  # Empty where the provider would show one, and this job has none.


class Listing(Struct, frozen=True):
    records: list[Record]
    next_cursor: str | None


class Live(Struct, frozen=True):
    """What the provider shows of a job before its end."""

    output: JsonText | None = None
    logs: str | None = None
    progress: float | None = None
    stream_url: str | None = None


class Traits(Struct, frozen=True, kw_only=True):
    """What is so of every account at a provider. The first five are defaults for its settings."""

    base_url: str = ""
    asset_hosts: tuple[str, ...] = ()
    creates_per_second: float = 10
    reads_per_second: float = 20
    deadline_seconds: float = 86_400
    longer_deadlines: tuple[tuple[str, float], ...] = ()
    webhooks: Literal["per_job", "per_account"] | None = "per_job"
    webhooks_are_hints: bool = False  # Thin or unsigned, so each only brings a status read forward.
    can_read: bool = True
    has_live: bool = False
    limits_per_model: bool = False  # A 429 is about one model or endpoint.
    list_is_complete: bool = False  # Every job is listed, open ones too, with the time of its creation.
    forgets_jobs: bool = True  # A status read of an old job answers 404.
    keeps_seconds: float | None = None  # The shortest that a result lasts after its job's end.
