"""The console's questions. Each reads a bounded number of rows, and takes no lock."""

from collections.abc import Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any, NamedTuple, get_args

import msgspec
from msgspec import Struct
from msgspec.structs import asdict

from jobrelay.ledger.budgets import Limit
from jobrelay.ledger.database import Database
from jobrelay.ledger.dead_letters import DeadLetter
from jobrelay.ledger.reads import ids_around
from jobrelay.schemas.health import LATEST_ENDS, ModelHealth
from jobrelay.schemas.names import first_id_at
from jobrelay.schemas.states import State, is_end


class Selection(Struct, frozen=True, kw_only=True):
    """Erased jobs are never selected."""

    tenant: str | None = None
    provider: str | None = None
    model: str | None = None
    route: str | None = None
    user: str | None = None
    group: str | None = None
    states: Sequence[State] = get_args(State)
    since: datetime | None = None  # Created at this time or later.
    until: datetime | None = None
    ended_since: datetime | None = None
    ended_until: datetime | None = None
    shadows: bool | None = False  # Only shadows, or none of them. None takes both.
    erring: bool = False  # Only open jobs whose last call failed.

    def values(self, state: State | None) -> dict[str, Any]:
        """Each state has its own best index, so a statement takes one at a time."""
        return asdict(self) | {
            "state": state,
            "is_end": is_end(state),
            "first_id": self.since and first_id_at("job", self.since),
            "end_id": ids_around(None, self.until)[1],
        }


class Span(NamedTuple):
    tenant: str | None
    since: datetime
    until: datetime


class GroupSummary(NamedTuple):
    tenant: str
    name: str
    newest_id: str
    closed_at: datetime | None
    ended_at: datetime | None
    jobs: int
    open: int
    completed: int
    failed: int
    cost: Decimal | None
    last_created_at: datetime | None


class Ends(Struct, frozen=True):
    """The jobs that ended in a span of time, and how long the completed ones took."""

    completed: int = 0
    failed: int = 0
    canceled: int = 0
    median_seconds: float | None = None
    p95_seconds: float | None = None

    @property
    def total(self) -> int:
        return self.completed + self.failed + self.canceled


async def _newest(database: Database, statement: str, selection: Selection, limit: int, **more: Any) -> list[str]:
    rows = []
    for state in selection.states:
        rows += await database.rows(statement, limit=limit, **selection.values(state), **more)
    return [job_id for job_id, _ in sorted(rows, key=lambda row: (row[1], row[0]), reverse=True)[:limit]]


async def job_ids(database: Database, selection: Selection, cursor: str | None, limit: int) -> list[str]:
    return await _newest(database, "list_browsed_jobs", selection, limit, cursor=cursor)


async def retryable(
    database: Database, selection: Selection, chosen: list[str] | None, are_retries: bool | None, limit: int
) -> list[str]:
    return await _newest(database, "retryable_jobs", selection, limit, job_ids=chosen, are_retries=are_retries)


async def count_jobs(database: Database, selection: Selection, state: State, limit: int) -> int:
    return int((await database.rows("count_browsed_jobs", limit=limit, **selection.values(state)))[0][0])


async def nth_newest(database: Database, selection: Selection, count: int) -> datetime | None:
    rows = await database.rows("nth_browsed_job", count=count, **selection.values(None))
    return rows[0][0] if rows else None


async def successors(database: Database, job_id: str) -> dict[str, str]:
    """The job's `retry`, `correction` and `shadow`, where it has them."""
    return dict(await database.rows("successor_jobs", job_id=job_id))


async def input_start(database: Database, job_id: str, chars: int) -> str | None:
    rows = await database.rows("input_start", job_id=job_id, chars=chars)
    return rows[0][0] if rows else None


async def count_open_reviews(database: Database, tenant: str | None, limit: int) -> int:
    return int((await database.rows("count_open_reviews", tenant=tenant, limit=limit))[0][0])


async def newest_dead_letters(database: Database, before: int | None, limit: int, bytes_max: int) -> list[DeadLetter]:
    rows = await database.rows("newest_dead_letters", before=before, limit=limit, bytes=bytes_max)
    return [DeadLetter(*row) for row in rows]


async def recent_groups(
    database: Database, tenant: str | None, cursor: str | None, limit: int, *, jobs_read: int, count_max: int
) -> list[GroupSummary]:
    bounds = {"limit": limit, "jobs_read": jobs_read, "count_max": count_max}
    return [GroupSummary(*row) for row in await database.rows("recent_groups", tenant=tenant, cursor=cursor, **bounds)]


async def budgets_of(database: Database, users: Sequence[tuple[str, str]]) -> list[Limit]:
    """Each of `users` is a tenant and a user. One without a budget is left out."""
    rows = await database.rows("budgets_of_users", tenants=[it[0] for it in users], users=[it[1] for it in users])
    return [Limit(*row) for row in rows]


async def nth_newest_end(database: Database, span: Span, count: int) -> datetime | None:
    rows = await database.rows("nth_newest_end", count=count, **span._asdict())
    return rows[0][0] if rows else None


async def ends_by_step(database: Database, span: Span, step_seconds: int) -> dict[int | None, Ends]:
    rows = await database.rows("ends_by_step", step_seconds=step_seconds, **span._asdict())
    return {step: Ends(*rest) for step, *rest in rows}


async def model_health(database: Database, span: Span) -> list[ModelHealth]:
    ((text,),) = await database.rows("model_health", latest=LATEST_ENDS, **span._asdict())
    return msgspec.json.decode(text, type=list[ModelHealth])
