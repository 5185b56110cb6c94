"""What callers and subscribers see."""

from datetime import datetime
from typing import Any, Generic, Literal, TypeVar

from msgspec import Struct, field

from jobrelay.schemas.bills import Basis
from jobrelay.schemas.records import Candidate, JobError, LostFile, Resolution
from jobrelay.schemas.requests import SourceVersion
from jobrelay.schemas.states import EntryKind, KeyRole, OperationState, ReviewAction, ReviewReason, Source, State

Item = TypeVar("Item")

WaitingOn = Literal[
    "earlier_job", "submit", "provider_account", "create_reply", "lookup", "review", "provider", "cancel", "files"
]


class Page(Struct, Generic[Item]):
    items: list[Item]
    next_cursor: str | None = None


class Asset(Struct, gc=False):
    asset_id: str
    url: str
    key: str
    content_type: str
    size: int
    sha256: str
    name: str | None = None  # None only in events that 0.1.0 published.


class Waiting(Struct, gc=False):
    """What an open job waits `on`.

    - `earlier_job`: the job that it comes after, or a free place among its user's jobs.
    - `submit`: its turn to be sent.
    - `provider_account`: an account that is paused or held.
    - `create_reply`, `cancel`: the provider's answer to that call.
    - `lookup`: proof of what an uncertain create did.
    - `review`: a person's decision.
    - `provider`: the end of the provider's job.
    - `files`: the copy of its files.
    """

    on: WaitingOn
    next_try_at: datetime | None
    last_error: str | None


class Cost(Struct, gc=False):
    amount: str  # A decimal number.
    currency: str
    basis: Basis


class Job(Struct, kw_only=True, gc=False):
    """One request to a provider. It is open until it has `finished_at`.

    - `attempt` is 1, unless the create was sent again as a new attempt.
    - `provider_job_id` and `provider_status` are the provider's own, once they are known.
    - `output` has the provider's shape, with each file replaced by its asset's URL, or by null if it was lost.
    - `output_url` takes the place of an `output` of over 256 KiB, and serves it as JSON.
    - `superseded` says that a higher version of its source was submitted.
    - `retry_of` is the job that it retries or corrects, and `shadow_of` the job that it copies.
    - `corrects` is the job whose misread end it replaces. That job names this one in `corrected_by`.
    - `logs` are the last 16,000 characters of a failed job's logs, unless `kafka.keep_inputs` is off.
    - `budget_left` is what its user's budget had left once it was accepted.
    - `after`, `after_jobs` and `after_group` hold the request's `after`: one job, several, or a group.
    """

    job_id: str
    tenant: str
    state: State
    attempt: int
    provider: str
    model: str
    provider_job_id: str | None
    provider_status: str | None
    request_key: str
    source: SourceVersion | None
    action: str
    superseded: bool
    metadata: Any
    output: Any
    output_url: str | None
    output_assets: list[Asset]
    error: JobError | None
    waiting: Waiting | None
    retry_of: str | None
    cancel_requested: bool
    deadline_at: datetime | None
    created_at: datetime
    finished_at: datetime | None
    erased_at: datetime | None
    route: str | None = None
    after: str | None = None
    shadow_of: str | None = None
    files_lost: tuple[LostFile, ...] = ()
    links_left: tuple[str, ...] = ()
    logs: str | None = None
    user: str | None = None
    group: str | None = None
    priority: int = 0
    usage: Any = None
    cost: Cost | None = None
    budget_left: str | None = None
    corrects: str | None = None
    corrected_by: str | None = None
    after_jobs: tuple[str, ...] = ()
    after_group: str | None = None


class Export(Struct):
    """`cursor` is where the next request goes on, now if `has_more` and otherwise later."""

    items: list[Job]
    cursor: str
    has_more: bool


class LiveOutput(Struct, frozen=True):
    """What the provider shows of a running job. A field is None where it shows none."""

    output: Any = None
    logs: str | None = None
    progress: float | None = None


class JobOperation(Struct):
    """One write to the provider. It is `uncertain` while nobody knows whether the provider acted on it."""

    kind: Literal["create", "cancel"]
    attempt: int
    state: OperationState
    uncertain: bool
    resource_id: str | None
    sent_at: datetime | None


class JobEvent(Struct):
    id: int
    at: datetime
    kind: EntryKind
    state: State | None
    source: Source
    detail: str


class Timeline(Struct):
    events: list[JobEvent]
    operations: list[JobOperation]
    duplicates_dropped: int


class Review(Struct, kw_only=True):
    review_id: str
    job_id: str
    tenant: str
    provider: str
    reason: ReviewReason
    detail: str
    operation: JobOperation
    candidates: list[Candidate] | None  # None unless the reader is an operator.
    actions: list[ReviewAction]
    recommended: ReviewAction | None
    opened_at: datetime
    resolution: Resolution | None


class ActionCost(Struct):
    """What one action would do to a preview's reviews.

    It can resolve `reviews` of them, and sends `creates` paid creates. `may_pay_twice` of those are for jobs whose
    earlier create may have been billed too.
    """

    reviews: int = 0
    creates: int = 0
    may_pay_twice: int = 0
    jobs_ended: int = 0


class ReviewPreview(Struct):
    """For an operator, `provider_job_ids` has the candidate of each review that has just one, for `bind`."""

    review_ids: list[str]
    provider_job_ids: dict[str, str]
    by_reason: dict[str, int]
    by_provider: dict[str, int]
    actions: dict[ReviewAction, ActionCost]
    next_cursor: str | None = None


class Unresolved(Struct):
    review_id: str
    code: str
    detail: str


class BulkOutcome(Struct):
    resolved: int = 0
    already_resolved: int = 0  # With this same action.
    unresolved: list[Unresolved] = field(default_factory=list)


class ProviderAccount(Struct, kw_only=True):
    provider: str
    status: Literal["active", "paused", "held", "halted"]
    reason: str | None
    next_try_at: datetime | None
    jobs_unsent: int
    jobs_in_flight: int
    jobs_in_review: int = 0  # They wait for a decision, and are in neither of the other counts.


class DeadLetter(Struct):
    id: int
    created_at: datetime
    job_id: str | None
    problem: str
    record: str | None = None  # A list leaves it out.


class KeptEvent(Struct):
    id: int
    problem: str


class EventsOutcome(Struct):
    """What a retry or a discard did with the events that it named."""

    cleared: list[int] = field(default_factory=list)
    kept: list[KeptEvent] = field(default_factory=list)
    missing: list[int] = field(default_factory=list)  # They were gone already, or never existed.


class UnmatchedEvent(Struct):
    id: int
    provider: str
    provider_job_id: str
    provider_status: str
    received_at: datetime


class WebhookUrl(Struct):
    """Its jobs are adopted for this tenant and user. Unless the account `adopts`, they wait as unmatched events."""

    url: str
    tenant: str
    user: str | None
    adopts: bool


class ApiKey(Struct):
    key_id: str
    tenant: str
    role: KeyRole
    created_at: datetime
    revoked_at: datetime | None
    name: str | None = None
    expires_at: datetime | None = None
    last_used_at: datetime | None = None

    @property
    def operator(self) -> bool:
        return self.role == "operator"

    @property
    def label(self) -> str:
        """How a review, a pause or a timeline names this key."""
        return f"{self.name} ({self.key_id})" if self.name else f"{self.key_id} ({self.tenant})"


class Link(Struct):
    url: str
    expires_at: datetime


class Token(Struct):
    token: str
    expires_at: datetime


class Receipt(Struct, kw_only=True):
    """The ledger's part is done. The sweeper removes the objects within moments, and keeps trying if it cannot."""

    jobs_erased: int
    files_erased: int
    has_more: bool = False
    kafka_copies_expire_at: datetime


class CallbackSecret(Struct):
    secret: str
    generation: int
    previous_expires_at: datetime | None


class Problem(Struct):
    """RFC 9457. `code` is stable; `detail` is for people."""

    type: str
    title: str
    status: int
    code: str
    detail: str


class BatchItem(Struct, omit_defaults=True):
    """What the same create would have been answered by itself."""

    status: int
    job: Job | None = None
    problem: Problem | None = None


class Batch(Struct):
    items: list[BatchItem]
