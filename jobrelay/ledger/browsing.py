"""The console's questions. Each reads a bounded number of rows, and takes no lock."""

from datetime import datetime

from msgspec import Struct
from msgspec.structs import asdict

from jobrelay.ledger.database import Database
from jobrelay.ledger.dead_letters import DeadLetter
from jobrelay.schemas.states import State


class Selection(Struct, frozen=True, kw_only=True):
    tenant: str | None = None
    provider: str | None = None
    route: str | None = None
    state: State | None = None
    first_id: str | None = None
    end_id: str | None = None  # The first id that is left out.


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


async def count_jobs(database: Database, selection: Selection, limit: int) -> int:
    return int((await database.rows("count_browsed_jobs", limit=limit, **asdict(selection)))[0][0])


async def nth_newest(database: Database, selection: Selection, count: int) -> datetime | None:
    rows = await database.rows("nth_browsed_job", count=count, **asdict(selection))
    return rows[0][0] if rows else None


async def retryable(database: Database, selection: Selection, job_ids: list[str] | None, limit: int) -> list[str]:
    rows = await database.rows("retryable_jobs", job_ids=job_ids, limit=limit, **asdict(selection))
    return [job_id for (job_id,) in rows]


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


async def nth_newest_end(database: Database, tenant: str | None, since: datetime, count: int) -> datetime | None:
    rows = await database.rows("nth_newest_end", tenant=tenant, since=since, count=count)
    return rows[0][0] if rows else None


async def ends_by_step(
    database: Database, tenant: str | None, since: datetime, step_seconds: int
) -> dict[int | None, Ends]:
    rows = await database.rows("ends_by_step", tenant=tenant, since=since, step_seconds=step_seconds)
    return {step: Ends(*rest) for step, *rest in rows}
