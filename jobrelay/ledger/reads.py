"""Questions about jobs. They take no locks."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from msgspec import Struct
from msgspec.structs import asdict

from jobrelay.ledger.batch import decode_jobs
from jobrelay.ledger.database import Database
from jobrelay.schemas.names import first_id_at
from jobrelay.schemas.records import JobRecord
from jobrelay.schemas.states import ReviewReason, State
from jobrelay.schemas.text import JsonText
from jobrelay.schemas.views import JobEvent

# A job's id has the time of the process that made it, and `created_at` that of the database.
CLOCK_GAP_MAX = timedelta(hours=1)
_EPOCH, _FAR = datetime(1970, 1, 2, tzinfo=UTC), datetime(9000, 1, 1, tzinfo=UTC)


class JobFilter(Struct, frozen=True, kw_only=True):
    tenant: str | None = None
    job_ids: list[str] | None = None
    states: Sequence[State] = ()
    provider: str | None = None
    provider_job_id: str | None = None
    source_id: str | None = None
    request_key: str | None = None
    route: str | None = None
    user: str | None = None
    group: str | None = None
    model: str | None = None
    action: str | None = None
    since: datetime | None = None  # Created at this time or later.
    until: datetime | None = None
    shadows: bool | None = False  # Only shadows, or none of them. None takes both.


class ReviewFilter(Struct, frozen=True, kw_only=True):
    tenant: str | None = None
    reason: ReviewReason | None = None
    provider: str | None = None
    since: datetime | None = None  # Opened at this time or later.
    until: datetime | None = None


def ids_around(since: datetime | None, until: datetime | None) -> tuple[str | None, str | None]:
    """Two ids that enclose those of the jobs created in this span. They narrow an index scan, and the times decide."""
    first = first_id_at("job", max(since, _EPOCH) - CLOCK_GAP_MAX) if since else None
    return first, first_id_at("job", min(until, _FAR) + CLOCK_GAP_MAX) if until else None


async def load_jobs(database: Database, job_ids: list[str]) -> dict[str, JobRecord]:
    async with database.transaction() as transaction:
        ((records,),) = await transaction.rows("load_jobs", job_ids=job_ids)
    return {job.row.job_id: job for job in decode_jobs(records)}


async def list_job_ids(database: Database, wanted: JobFilter, before: str | None, limit: int) -> list[str]:
    """Newest first."""
    first, last = ids_around(wanted.since, wanted.until)
    values = asdict(wanted) | {"states": list(wanted.states) or None, "first": first}
    values["state"] = wanted.states[0] if len(wanted.states) == 1 else None
    before = min(filter(None, (before, last)), default=None)
    return [job_id for (job_id,) in await database.rows("list_jobs", before=before, limit=limit, **values)]


async def job_progress(database: Database, job_ids: list[str]) -> list[tuple[str, bool, int]]:
    """Each job's id, whether it has ended, and the id of its last timeline entry. A group's key works too."""
    return await database.rows("job_progress", job_ids=job_ids, groups=[it for it in job_ids if "/" in it])


async def current_job_id(database: Database, tenant: str, source_id: str, action: str) -> str | None:
    rows = await database.rows("current_job", tenant=tenant, source_id=source_id, action=action)
    return rows[0][0] if rows else None


async def superseded_in_chain(database: Database, job_ids: Sequence[str]) -> str | None:
    """One of these jobs, or one that they come after, if it is superseded."""
    rows = await database.rows("superseded_in_chain", job_ids=list(job_ids)) if job_ids else []
    return rows[0][0] if rows else None


async def job_input(database: Database, job_id: str) -> JsonText | None:
    rows = await database.rows("load_inputs", job_ids=[job_id], bytes_max=1)
    return rows[0][1] if rows else None


async def timeline(database: Database, job_id: str, after: int = 0) -> list[JobEvent]:
    return [JobEvent(*row) for row in await database.rows("timeline", job_id=job_id, after=after)]


async def list_review_ids(
    database: Database, wanted: ReviewFilter, resolved: bool, after: str | None, limit: int
) -> list[str]:
    """Oldest job first."""
    rows = await database.rows("list_reviews", resolved=resolved, after=after, limit=limit, **asdict(wanted))
    return [review_id for (review_id,) in rows]


async def jobs_with_candidate(database: Database, provider: str, provider_job_id: str) -> list[JobRecord]:
    """The jobs whose open reviews mention this provider job among their candidates."""
    rows = await database.rows("jobs_with_candidate", provider=provider, provider_job_id=provider_job_id)
    return list((await load_jobs(database, [job_id for (job_id,) in rows])).values())


async def resource_of_another_tenant(database: Database, tenant: str, ids: list[str]) -> str | None:
    rows = await database.rows("resource_of_another_tenant", tenant=tenant, ids=ids)
    return rows[0][0] if rows else None
