"""How an installation is doing at one moment. Ages are in seconds, by the database's clock."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

from jobrelay.schemas.states import State, TaskKind

OPEN_STATES: tuple[State, ...] = ("creating", "queued", "running")
AccountStatus = Literal["active", "paused", "held"]


class JobTime(Struct, frozen=True):
    job_id: str
    seconds: float


class ProviderStats(Struct, kw_only=True):
    provider: str
    open_jobs: dict[State, int]  # Has each of `OPEN_STATES`.
    oldest_open: JobTime | None = None
    # This covers files that are not yet copied and have a known expiry. It is negative once that has passed.
    nearest_expiry: JobTime | None = None
    task_lag_seconds: dict[TaskKind, float]  # How long the most overdue task of each kind has waited for a worker.
    status: AccountStatus = "active"
    # These two are None in a tenant's snapshot, since tenants may share an account.
    status_reason: str | None = None
    last_webhook_at: datetime | None = None  # This is the last webhook that moved one of the account's newest jobs.

    @property
    def poll_lag_seconds(self) -> float:
        return self.task_lag_seconds["poll"]


class WaitingCompletions(Struct, frozen=True):
    topic: str
    count: int
    seconds: float


class Backlogs(Struct, frozen=True):
    """Figures for the whole installation, which only operators see."""

    outbox_age_seconds: float  # This is the age of the oldest event not known to be in Kafka.
    dead_letters: int
    unmatched_events: int
    halted: str | None  # This holds the reason for a halt, if there is one.
    lost_jobs: int  # Provider jobs that we paid for, and whose job a failover lost.
    forward_age_seconds: float  # This is the age of the oldest webhook that `forward_url` has not taken.
    waiting: tuple[WaitingCompletions, ...] = ()


class LedgerStats(Struct, frozen=True, kw_only=True):
    providers: list[ProviderStats]
    open_reviews: int
    oldest_review_seconds: float
    backlogs: Backlogs | None  # None in a tenant's snapshot.


class ConsumerLag(Struct, frozen=True):
    """The provider events that the processor group has not committed, and the age of the oldest."""

    records: int
    seconds: float


class HangingTransaction(Struct, frozen=True):
    """It keeps `read_committed` readers of a partition from the offsets between `offset` and `end`."""

    topic: str
    partition: int
    offset: int
    end: int
    seconds: float


class BudgetUse(Struct, frozen=True):
    scope: str
    name: str
    amount: float
    used: float


class Snapshot(Struct, frozen=True, kw_only=True):
    ledger: LedgerStats | None  # None if PostgreSQL did not answer.
    consumer_lag: ConsumerLag | None  # None if Kafka did not answer, and in a tenant's snapshot.
    hanging: list[HangingTransaction] | None = None  # It is None wherever `consumer_lag` is.
    unavailable: tuple[Literal["database", "kafka"], ...]
    store_is_up: bool | None = None  # None if it was not asked.
    budgets: tuple[BudgetUse, ...] = ()  # Those in the settings. A tenant's snapshot has none.
