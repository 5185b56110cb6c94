"""What an audit asks of the ledger. It only reads."""

from collections.abc import AsyncIterator
from datetime import datetime
from decimal import Decimal
from typing import Literal

import msgspec

from jobrelay.ledger.database import Database
from jobrelay.ledger.reads import JobFilter, list_job_ids, load_jobs
from jobrelay.schemas.records import AssetRow, JobRecord

PAGE = 1000


async def settled_before(database: Database) -> datetime:
    moment: datetime = (await database.rows("audit_settled_before"))[0][0]
    return moment


async def log_gaps(database: Database, since: datetime | None) -> list[tuple[int, int, int, datetime]]:
    return await database.rows("audit_gaps", since=since)


async def wrong_totals(database: Database) -> list[tuple[str, Decimal, Decimal]]:
    """Each tenant whose usage totals differ from the bills of its ended jobs, with both sums."""
    return await database.rows("audit_totals")


async def count_dead_letters(database: Database) -> int:
    return int((await database.rows("audit_dead_letters"))[0][0])


async def job_pages(database: Database, since: datetime | None) -> AsyncIterator[list[JobRecord]]:
    """Newest first, so that jobs made meanwhile cannot keep it going."""
    before = None
    while job_ids := await list_job_ids(database, JobFilter(since=since, shadows=None), before, PAGE):
        yield list((await load_jobs(database, job_ids)).values())
        before = job_ids[-1]


async def upload_pages(database: Database, since: datetime | None) -> AsyncIterator[list[AssetRow]]:
    after = ""
    while rows := await database.rows("audit_uploads", after=after, since=since, limit=PAGE):
        page = [msgspec.json.decode(text, type=AssetRow) for (text,) in rows]
        yield page
        after = page[-1].asset_id


async def object_standings(database: Database, keys: list[str]) -> dict[str, Literal["named", "in_hand", "stray"]]:
    """An object is in hand while a copy, an upload or a sweep of its folder is under way or due."""
    async with database.transaction() as transaction:
        return dict(await transaction.rows("audit_objects", keys=keys))
