"""A working copy of one job, with the few moves that every rule is made of."""

import math
from collections.abc import Mapping
from copy import copy
from datetime import datetime, timedelta
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from jobrelay.lifecycle.pricing import PriceList
from jobrelay.lifecycle.run_times import Outlook
from jobrelay.schemas.backoff import backoff_seconds
from jobrelay.schemas.records import (
    Candidate,
    JobError,
    JobRecord,
    JobRow,
    Operation,
    Resolution,
    ReviewRow,
    Task,
    TimelineEntry,
)
from jobrelay.schemas.states import (
    BLOCKING,
    EndState,
    EntryKind,
    OperationState,
    ReviewAction,
    ReviewReason,
    Source,
    State,
    TaskKind,
)
from jobrelay.settings import TenantSettings, TimingSettings

RETRY_FIRST_SECONDS = 0.5
RETRY_LONGEST_SECONDS = 60
REVIEWS_MAX = 100


class Policy(Struct, frozen=True):
    """All that the rules know beside the job itself: the settings, and how its account behaves."""

    timing: TimingSettings
    deadline_seconds: float
    has_webhooks: bool
    can_read: bool = True
    reads_under_model: bool = False
    longer_deadlines: tuple[tuple[str, float], ...] = ()  # For models whose names start so.
    keeps_seconds: float | None = None  # The shortest that a result lasts after its job's end.
    tenants: Mapping[str, TenantSettings] = field(default_factory=dict)
    prices: PriceList = PriceList()
    limited_tenants: frozenset[str] = frozenset()  # Their users' jobs in flight are limited.
    outlook: Outlook = field(default_factory=Outlook)

    @property
    def unread_seconds_max(self) -> float:
        """How long a job's status reads may fail before a review opens."""
        return min(self.timing.copy_stalled_seconds, (self.keeps_seconds or math.inf) / 3)

    def deadline_for(self, model: str) -> float:
        longer = (seconds for start, seconds in self.longer_deadlines if model.startswith(start))
        return max([self.deadline_seconds, *longer])


def callback_url_of(row: JobRow, tenants: Mapping[str, TenantSettings]) -> str | None:
    """The job's own URL, or else its tenant's. No job stores its tenant's, so a changed one serves old jobs too."""
    if row.callback_url or row.shadow_of or row.erased_at or row.tenant not in tenants:
        return row.callback_url
    standing = tenants[row.tenant].callback_url
    return None if standing is None else standing.get_secret_value()


class Changes(Struct, frozen=True, gc=False):
    job: JobRecord
    timeline: list[TimelineEntry]


class Draft:
    __slots__ = ("assets", "now", "operations", "policy", "reviews", "row", "tasks", "timeline")

    def __init__(self, job: JobRecord, now: datetime, policy: Policy) -> None:
        self.row = copy(job.row)
        self.operations = {(operation.kind, operation.attempt): operation for operation in job.operations}
        self.tasks = {task.kind: task for task in job.tasks}
        self.reviews = job.reviews
        self.assets = job.assets
        self.timeline: list[TimelineEntry] = []
        self.now = now
        self.policy = policy

    def changes(self) -> Changes:
        operations, tasks = tuple(self.operations.values()), tuple(self.tasks.values())
        return Changes(JobRecord(self.row, operations, tasks, self.reviews, self.assets), self.timeline)

    # State

    @property
    def ended(self) -> bool:
        return self.row.finished_at is not None

    @property
    def overdue(self) -> bool:
        return self.row.deadline_at is not None and self.now >= self.row.deadline_at

    @property
    def callback_url(self) -> str | None:
        return callback_url_of(self.row, self.policy.tenants)

    @property
    def calls_back_at_end(self) -> bool:
        return self.callback_url is not None and (self.row.webhook is None or "completed" in self.row.webhook.events)

    def note(self, source: Source, detail: str, kind: EntryKind = "note") -> None:
        if not self.row.erased_at:
            self.timeline.append(TimelineEntry(self.row.job_id, self.now, kind, None, source, detail))

    def enter(self, state: State, source: Source, detail: str) -> None:
        self.row.state = state
        self.timeline.append(TimelineEntry(self.row.job_id, self.now, "state", state, source, detail))

    def end(self, state: EndState, source: Source, detail: str, error: JobError | None = None) -> None:
        if self.ended:
            raise RuntimeError(f"{self.row.job_id} has already ended")
        self.row.finished_at = self.now
        self.row.error = error
        self.row.copied = self.row.rule_error = None
        if self.row.latch:
            self.row.latch = replace(self.row.latch, output=None)
        self.drop("after", "submit", "poll", "deadline", "copy")
        self.settle_reviews(BLOCKING, source, "the job ended")
        self.enter(state, source, detail)
        if self.calls_back_at_end:
            self.schedule("notify", self.now)

    def fail(self, source: Source, error: JobError) -> None:
        self.end("failed", source, error.message, error)

    # Operations

    @property
    def create(self) -> Operation:
        return self.operations["create", self.row.attempt]

    @property
    def sent_at(self) -> datetime:
        """When the current attempt was sent, or when the job was adopted."""
        return self.create.sent_at or self.row.created_at

    def put(self, operation: Operation) -> Operation:
        self.operations[operation.kind, operation.attempt] = operation
        return operation

    def mark(self, operation: Operation, state: OperationState, source: Source, why: str | None, **fields: Any) -> None:
        """Move an operation, and log the decision with its reason."""
        self.put(replace(operation, state=state, **fields))
        if why is not None:
            self.note(source, f"{operation.kind} (attempt {operation.attempt}) {state}: {why}", "operation")

    # Tasks

    def after(self, seconds: float) -> datetime:
        return self.now + timedelta(seconds=seconds)

    def schedule(self, kind: TaskKind, due_at: datetime, tries: int = 0, error: str | None = None) -> None:
        """Set a task's due time. Any lease on it ends."""
        row = self.row
        self.tasks[kind] = Task(
            job_id=row.job_id,
            kind=kind,
            provider=row.provider,
            due_at=due_at,
            lane=self._lane(kind),
            expires_at=(row.latch.expires_at or row.latch.at) if kind == "copy" and row.latch else None,
            tries=tries,
            last_error=error,
            priority=row.priority,
            owner=self.owner,
        )

    @property
    def owner(self) -> str | None:
        """Whose limit of jobs in flight this job counts against, if any."""
        row = self.row
        is_limited = row.user and row.tenant in self.policy.limited_tenants and row.shadow_of is None
        return f"{row.tenant} {row.user}" if is_limited else None

    def _lane(self, kind: TaskKind) -> str | None:
        """A tenant has its own lanes: one for each quota that it sends to, and for each host of its callbacks."""
        row = self.row
        if kind in ("notify", "progress"):
            return f"{row.tenant} " + (self.callback_url or "").partition("://")[2].partition("/")[0].partition("?")[0]
        if kind == "submit" and row.quota:
            return f"{row.tenant} {row.quota}"
        return row.tenant if kind in ("submit", "copy") else None

    def make_due(self, kind: TaskKind) -> None:
        """Make a task due now. A worker that holds it may have looked too early, so its lease ends."""
        task = self.tasks.get(kind)
        if task is None:
            self.schedule(kind, self.now)
        elif task.due_at > self.now:
            self.tasks[kind] = replace(task, due_at=self.now, lease_id=None)

    def retry_at(self, tries: int) -> datetime:
        return self.after(backoff_seconds(tries, RETRY_FIRST_SECONDS, RETRY_LONGEST_SECONDS, seed=self.row.job_id))

    def retry_later(self, task: Task, error: str | None) -> None:
        self.schedule(task.kind, self.retry_at(task.tries), task.tries + 1, error)

    def lease(self, task: Task, lease_id: str) -> None:
        due_at = self.after(self.policy.timing.lease_seconds)
        read_at = self.now if task.kind in ("poll", "copy") else None
        self.tasks[task.kind] = replace(task, lease_id=lease_id, due_at=due_at, read_at=read_at)

    def held_by(self, lease_id: str) -> Task | None:
        """The task that this lease still holds. A worker that has lost its lease finds none."""
        for task in self.tasks.values():
            if task.lease_id == lease_id:
                return task
        return None

    def drop(self, *kinds: TaskKind) -> None:
        for kind in kinds:
            self.tasks.pop(kind, None)

    # Reviews

    def open_review(
        self,
        reason: ReviewReason,
        source: Source,
        detail: str,
        recommended: ReviewAction | None,
        subject: str = "",
        candidates: tuple[Candidate, ...] = (),
    ) -> None:
        """Open a review, or bring an open one up to date. One that a person has resolved stays resolved."""
        row = self.row
        for review in self.reviews:
            if (review.reason, review.subject, review.attempt) != (reason, subject, row.attempt):
                continue
            if review.resolution is None:
                self.put_review(replace(review, detail=detail, candidates=candidates, recommended=recommended))
                return
            if review.resolution.action is not None:
                return
        if row.erased_at or (len(self.reviews) >= REVIEWS_MAX and reason not in BLOCKING):
            return
        review = ReviewRow(
            review_id=f"rev_{row.job_id.removeprefix('job_')}_{len(self.reviews) + 1}",
            job_id=row.job_id,
            tenant=row.tenant,
            reason=reason,
            subject=subject,
            attempt=row.attempt,
            detail=detail,
            candidates=candidates,
            recommended=recommended,
            opened_at=self.now,
        )
        self.reviews += (review,)
        self.note(source, f"{review.review_id} opened ({reason}): {detail}", "review")

    def put_review(self, changed: ReviewRow) -> None:
        self.reviews = tuple(changed if old.review_id == changed.review_id else old for old in self.reviews)

    def close_review(self, review: ReviewRow, source: Source, resolution: Resolution) -> None:
        self.put_review(replace(review, resolution=resolution))
        verdict = f"resolved by {resolution.by} with {resolution.action}" if resolution.action else "closed"
        self.note(source, f"{review.review_id} {verdict}: {resolution.reason}", "review")

    def settle_reviews(
        self, reasons: tuple[ReviewReason, ...], source: Source, why: str, subject: str | None = None
    ) -> None:
        """Close reviews whose cause has gone. With a `subject`, only those about it."""
        for review in self.reviews:
            if review.resolution is None and review.reason in reasons and subject in (None, review.subject):
                self.close_review(review, source, Resolution(None, "jobrelay", why, self.now))
