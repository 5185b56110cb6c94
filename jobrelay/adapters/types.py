"""What an adapter is given, and what it answers or raises."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from datetime import datetime
from typing import Literal, Self

from msgspec import Raw, Struct, field

from jobrelay.net.http import CallFailed
from jobrelay.schemas.errors import JobrelayError
from jobrelay.schemas.observation import Observation
from jobrelay.schemas.states import EndState
from jobrelay.schemas.text import JsonText


class Unreadable(JobrelayError):
    """A payload is not a record of one of this provider's jobs."""


class NotJson(Unreadable):
    pass


class AboutNoJob(Unreadable):
    """An account-wide webhook is about something other than a job. This is not a fault."""


class Rejected(CallFailed):
    """The provider refused this request. Nothing was created, and sending it again would not help."""

    # True if the reply is not in the provider's own format, so that a gateway in front of it may have sent it.
    may_be_gateways = False


class NoSuchJob(Rejected):
    pass


class NotNow(CallFailed):
    """The provider refused the whole account: it is throttled, out of credit or has a bad key. Nothing was created."""

    def __init__(self, reason: str, retry_after_seconds: float | None = None, *, is_throttle: bool = False) -> None:
        super().__init__(reason)
        self.is_throttle = is_throttle  # Where the provider limits each model by itself, only this one is refused.
        self.retry_after_seconds = retry_after_seconds


class InputFile(Struct, frozen=True):
    name: str
    content_type: str
    size: int
    chunks: Callable[[], AsyncIterator[bytes]]

    @classmethod
    def holding(cls, name: str, content_type: str, content: bytes) -> Self:
        async def chunks() -> AsyncIterator[bytes]:
            yield content

        return cls(name, content_type, len(content), chunks)


class Order(Struct, frozen=True, gc=False):
    """One attempt to create a job."""

    model: str
    input: JsonText  # Each input file appears in it as a signed link.
    reference: str  # Our own name for this attempt, which a provider may show again in its list.
    webhook_url: str | None = None
    files: Mapping[str, InputFile] = field(default_factory=dict)  # By link, for a provider that takes the bytes.
    wants_live: bool = False  # Someone wants a webhook whenever the output or the logs grow.


class ProviderJob(Struct, frozen=True):
    id: str
    model: str
    handle: str | None = None  # What the create's `Observation.handle` kept for later calls, such as a status URL.
    reference: str = ""
    load_input: Callable[[], Awaitable[JsonText | None]] | None = None


class Record(Struct, frozen=True, gc=False):
    """A provider's description of one job. `parse` must read `payload` as this record again."""

    observation: Observation
    payload: bytes
    webhook_url: str | None = None
    input: Raw | None = None
    created_at: datetime | None = None
    reference: str | None = None  # This is empty if the provider shows references and this job has none.


class Listing(Struct, frozen=True):
    records: list[Record]
    next_cursor: str | None


class Live(Struct, frozen=True):
    """What the provider shows of a job before its end."""

    output: JsonText | None = None
    logs: str | None = None
    progress: float | None = None
    stream_url: str | None = None
    has_ended: bool = False  # The read that showed this also showed the job's end.


class Traits(Struct, frozen=True, kw_only=True):
    """Facts that hold for every account at a provider. The first five are defaults for an account's settings."""

    base_url: str = ""
    asset_hosts: tuple[str, ...] = ()
    creates_per_second: float = 10
    reads_per_second: float = 20
    deadline_seconds: float = 86_400
    longer_deadlines: tuple[tuple[str, float], ...] = ()  # Pairs of the start of a model's name, and its seconds.
    webhooks: Literal["per_job", "per_account"] | None = "per_job"
    # Its webhooks are unsigned or hold no result, so each only triggers a status read.
    webhooks_are_hints: bool = False
    can_read: bool = True
    reads_under_model: bool = False  # A status read needs the job's model, which its webhooks do not name.
    has_live: bool = False  # It shows output, logs or progress before a job's end.
    limits_per_model: bool = False  # A 429 is about one model or endpoint.
    list_is_complete: bool = False  # Every job is listed, open ones too, with the time of its creation.
    lists_by_time: bool = False  # The provider applies both ends of a span, so its parts can be read side by side.
    # One model for each of its lists, if they are fixed. Otherwise the lists of the models in use are searched.
    models_of_lists: tuple[str, ...] = ()
    shows_webhook_url: bool = False  # A status read shows the webhook URL that the job was created with.
    forgets_jobs: bool = True  # A status read of an old job answers 404.
    keeps_seconds: float | None = None  # The provider keeps a result at least this long after the job's end.
    # A pattern for the ids that an input can name. Those in another tenant's `Observation.resources` are refused.
    resource_id: str | None = None
    upload_bytes_max: int = 0  # The largest input file that `upload` takes, or 0 if the provider stores none.
    # For a price by the second: the name of the run time in `Observation.metrics`, and the seconds in one unit of it.
    run_seconds: tuple[str, float] | None = None
    billed_ends: tuple[EndState, ...] = ("completed", "canceled")  # The ends whose measured usage is billed.
    bills_failures_of: tuple[str, ...] = ()  # Models whose names start so are billed for a failed run too.
