"""A job as the ledger holds it. This is the one definition of its fields: the SQL, retries and recovery follow it."""

from datetime import datetime
from typing import Annotated, Literal, TypeVar

from msgspec import Struct
from msgspec.structs import fields, replace

from jobrelay.schemas.bills import Billing
from jobrelay.schemas.observation import Observation
from jobrelay.schemas.states import (
    EndState,
    EntryKind,
    ErrorCode,
    IfUncertain,
    OperationState,
    ReviewAction,
    ReviewReason,
    Source,
    State,
    TaskKind,
    WebhookEvent,
)
from jobrelay.schemas.text import JsonText

_Value = TypeVar("_Value")
# Marks a field that a retry or a correction takes over from the job before it.
Inherited = Annotated[_Value, "inherited"]

# Each kind of key has its own namespace, so a caller's key never collides with one that we derive.
KeyKind = Literal["caller", "source", "retry", "correction", "adopted", "shadow"]

# Why a create is uncertain: its call failed, its submitter never reported, or the ledger may have forgotten it.
Doubt = Literal["unanswered", "unheard", "restored"]
# The lane of a lookup that goes on beside a review or after its job's end. It takes no place among the jobs in flight.
BACKGROUND = "background"
# The lane of an `after` task whose job waits for its user's other jobs.
PARKED = "parked"

Trouble = Literal[
    "missing",  # Its link leads to no file, which may pass.
    "gone",  # The provider says that it has removed the output.
    "failing",  # Its host fails, or is too slow.
    "blocked",  # Its host is not among the account's `asset_hosts`.
    "refused",  # A check refuses it.
    "unstored",  # Our store or scanner fails.
]


class JobError(Struct, frozen=True):
    code: ErrorCode
    message: str


class Latch(Struct, frozen=True, omit_defaults=True):
    """The provider's first confirmed end. It holds the provider's output until the files are copied."""

    state: EndState
    source: Source
    at: datetime
    error: JobError | None = None
    output: JsonText | None = None
    payload_key: str | None = None
    expires_at: datetime | None = None
    keep_foreign_links: bool = False
    lacks_details: bool = False  # Its usage or logs are to be read while its files are copied.
    metrics: JsonText | None = None


class Target(Struct, frozen=True, omit_defaults=True):
    """Where a routed job may run. The job keeps its own copy, so a changed route leaves open jobs as they were."""

    provider: str
    model: str
    input: JsonText | None = None
    drop: tuple[str, ...] = ()
    output: JsonText | None = None


class AfterAll(Struct, frozen=True, omit_defaults=True):
    """Several earlier jobs, or a group. A group's jobs are listed once it has ended, unless they are too many."""

    jobs: tuple[str, ...] = ()
    group: str | None = None
    allow_failures: bool = False


class WebhookFilter(Struct, frozen=True, omit_defaults=True):
    """Which events a callback in Replicate's format is for, and how far it has been told."""

    events: tuple[WebhookEvent, ...]
    start_is_due: bool = False
    live_chars: int = 0

    @property
    def wants_live(self) -> bool:
        return "output" in self.events or "logs" in self.events


class AssetRow(Struct, frozen=True, kw_only=True, gc=False):
    asset_id: str
    job_id: str | None  # An upload has none.
    tenant: str
    position: int | None  # The output itself has none, where it is stored as a file because of its size.
    key: str
    content_type: str
    size: int
    sha256: str
    link_epoch: int = 0  # Signed into each link, so raising it revokes them all.
    name: str | None = None  # None where 0.1.0 stored it.
    user: str | None = None  # Only an upload has one.


class FileCopy(Struct, frozen=True, omit_defaults=True, gc=False):
    """How one file of an output stands: stored as `asset`, or in `trouble`."""

    path: str  # A JSONPath into the provider's output.
    asset: AssetRow | None = None
    trouble: Trouble | None = None
    detail: str = ""
    link: str | None = None  # Set if it may be no file, and so stays in the output unless it is copied.
    is_incidental: bool = False
    failing_since: datetime | None = None
    missing_since: datetime | None = None

    @property
    def is_settled(self) -> bool:
        return self.trouble in (None, "gone", "refused")


class Copied(Struct, frozen=True, omit_defaults=True, gc=False):
    """What the copy of an open job has done, and the output with which the job would end now."""

    files: tuple[FileCopy, ...] = ()
    links_left: tuple[str, ...] = ()
    output: JsonText | None = None
    document: AssetRow | None = None  # Holds the output if that is too big for the ledger.

    @property
    def has_no_output(self) -> bool:
        return self.output is None and self.document is None

    @property
    def assets(self) -> tuple[AssetRow, ...]:
        """Numbered in order. The document has no number, and comes last."""
        kept = (file.asset for file in self.files if file.asset)
        files = tuple(replace(asset, position=position) for position, asset in enumerate(kept))
        return (*files, self.document) if self.document else files


class LostFile(Struct, frozen=True):
    path: str
    code: Literal["output_expired", "output_rejected"]
    message: str


class PublishedJob(Struct, kw_only=True, gc=False):
    """The fields of a job that its transition events carry, and so those that a recovery can restore."""

    job_id: str
    tenant: Inherited[str]
    key_kind: KeyKind
    request_key: str
    request_hash: Inherited[str]
    provider: Inherited[str]
    model: Inherited[str]
    created_at: datetime
    state: State = "creating"
    attempt: int = 1
    provider_job_id: str | None = None
    provider_status: str | None = None
    source_id: Inherited[str | None] = None
    source_version: Inherited[int | None] = None
    action: Inherited[str] = "default"
    superseded: bool = False
    metadata: Inherited[JsonText] = "{}"
    retry_of: str | None = None
    deadline_seconds: Inherited[float | None] = None
    deadline_at: datetime | None = None
    cancel_requested: bool = False
    duplicates: int = 0
    latch: Latch | None = None
    output: JsonText | None = None
    error: JobError | None = None
    finished_at: datetime | None = None
    callback_url: Inherited[str | None] = None
    erased_at: datetime | None = None
    route: Inherited[str | None] = None
    shadow_of: Inherited[str | None] = None
    traceparent: Inherited[str | None] = None
    targets: Inherited[tuple[Target, ...] | None] = None  # The one in use comes first, and then its fallbacks.
    after: Inherited[str | None] = None
    webhook: WebhookFilter | None = None
    files_lost: tuple[LostFile, ...] | None = None
    links_left: tuple[str, ...] | None = None
    if_uncertain: Inherited[IfUncertain | None] = None  # None is `review`.
    resources: tuple[str, ...] | None = None  # What it made at its provider. No other tenant's job may name these ids.
    logs: str | None = None  # Only a failed job has them.
    user: Inherited[str | None] = None
    group: Inherited[str | None] = None
    priority: Inherited[int | None] = None
    after_all: Inherited[AfterAll | None] = None
    billing: Billing | None = None


class JobRow(PublishedJob, kw_only=True, gc=False):
    """A new field goes here, and stays inside the ledger unless it is moved up on purpose."""

    copied: Copied | None = None
    rule_error: str | None = None
    cancel_requested_at: datetime | None = None
    corrected_by: str | None = None
    quota: str | None = None  # The model or endpoint under which the provider limits it, if it has such limits.
    awaited_until: datetime | None = None  # A caller waits for its end, which only a status read can bring.
    run_seconds: float | None = None  # From its create to the provider's end, as near as is known.

    def is_awaited(self, now: datetime) -> bool:
        return self.awaited_until is not None and now < self.awaited_until

    @property
    def is_retryable(self) -> bool:
        return self.state in ("failed", "canceled") or bool(self.files_lost)

    @property
    def earlier_ids(self) -> tuple[str, ...]:
        return (self.after,) if self.after else self.after_all.jobs if self.after_all else ()

    @property
    def fallbacks(self) -> tuple[Target, ...]:
        """The targets that it may yet be moved to."""
        return () if self.targets is None or self.provider_job_id or self.finished_at else self.targets[1:]


INHERITED = tuple(it.name for it in fields(JobRow) if "inherited" in getattr(it.type, "__metadata__", ()))


class Lead(Struct, frozen=True):
    """The furthest that a webhook has reported of a provider job that is not yet known to be ours."""

    observation: Observation
    echoed: bool
    heard_at: datetime | None = None
    missing_since: datetime | None = None  # This is when the provider first said that it does not know the job.


class Operation(Struct, frozen=True, kw_only=True, gc=False):
    """One outbound write. It is uncertain while it has `uncertain_since`."""

    job_id: str
    kind: Literal["create", "cancel"]
    attempt: int
    provider: str
    state: OperationState = "pending"
    resource_id: str | None = None
    sent_at: datetime | None = None
    uncertain_since: datetime | None = None
    leads: tuple[Lead, ...] = ()
    borrowed: bool = False  # A correction, or a retry that fetches first, uses an earlier job's provider job.
    handle: str | None = None
    doubt: Doubt | None = None


class Task(Struct, frozen=True, kw_only=True, gc=False):
    """Work that a job waits on. While it is leased, `due_at` is when the lease runs out."""

    job_id: str
    kind: TaskKind
    provider: str
    due_at: datetime
    lane: str | None = None  # Lanes take turns. See `Draft._lane`.
    expires_at: datetime | None = None  # For a copy: when the provider may remove the files.
    lease_id: str | None = None
    tries: int = 0
    last_error: str | None = None
    failing_since: datetime | None = None  # Every try since then has failed.
    missing_since: datetime | None = None  # Every try since then was answered, and found no provider job.
    priority: int | None = None
    owner: str | None = None  # The tenant and the user, if the user's jobs in flight are limited.
    read_at: datetime | None = None  # For a poll or a copy: when its latest try began.
    open_at: datetime | None = None  # For a poll: when the provider job was last known to be open.
    is_awaited: bool | None = None  # For a poll: a copy of what the job says, so that counting needs no join.


class Candidate(Struct, frozen=True):
    provider_job_id: str
    provider_status: str
    why: str
    created_at: datetime | None = None


class Resolution(Struct, frozen=True):
    """`action` is None where the cause went away by itself."""

    action: ReviewAction | None
    by: str
    reason: str
    at: datetime
    corrected_job_id: str | None = None


class ReviewRow(Struct, frozen=True, kw_only=True):
    review_id: str
    job_id: str
    tenant: str
    reason: ReviewReason
    subject: str  # Tells apart two reviews of one reason, so that a repeated fact opens no second one.
    attempt: int
    detail: str
    candidates: tuple[Candidate, ...]
    recommended: ReviewAction | None
    opened_at: datetime
    resolution: Resolution | None = None
    result: Observation | None = None  # The end that a replay read, for a corrected job.
    logged_output: JsonText | None = None  # The output as it was misread, unless `result` has the same.


class TimelineEntry(Struct, frozen=True, gc=False):
    job_id: str
    at: datetime
    kind: EntryKind
    state: State | None
    source: Source
    detail: str


class JobRecord(Struct, frozen=True, gc=False):
    """Everything that `decide` may read or change, loaded under one lock."""

    row: JobRow
    operations: tuple[Operation, ...] = ()
    tasks: tuple[Task, ...] = ()
    reviews: tuple[ReviewRow, ...] = ()
    assets: tuple[AssetRow, ...] = ()

    def task(self, kind: TaskKind) -> Task | None:
        return next((task for task in self.tasks if task.kind == kind), None)

    def create(self, attempt: int) -> Operation | None:
        return next((op for op in self.operations if op.kind == "create" and op.attempt == attempt), None)

    @property
    def sent_at(self) -> datetime:
        """When the current attempt was sent, or when the job was adopted."""
        create = self.create(self.row.attempt)
        return (create and create.sent_at) or self.row.created_at
