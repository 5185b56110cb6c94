"""Applies retention. A job loses its files, then its contents, and at last its history, each in its tenant's time.

It goes in rounds, a page at a time, over whatever is old enough for the tenant with the shortest period. So a new job
writes to no index for it. The more a round had to pass over, the longer the rest before the next.
"""

import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from jobrelay.ledger import erasure, reduction
from jobrelay.ledger.ledger import Ledger
from jobrelay.lifecycle.facts import FilesExpired
from jobrelay.settings.behaviour import RetentionSettings

PAGE = 500
# Passing over a row takes about a hundredth of this.
REST_SECONDS_PER_ROW = 0.001
REST_SECONDS_MAX = 6 * 3600
_START = datetime.min.replace(tzinfo=UTC), ""


class _Aged(NamedTuple):
    at: datetime
    name: str
    tenant: str
    age: timedelta
    is_ready: bool | None


class _Stage(NamedTuple):
    search: str
    days: Callable[[RetentionSettings], float | None]
    expire: Callable[[Ledger, list[_Aged]], Awaitable[None]]


async def _erase_jobs(ledger: Ledger, due: list[_Aged]) -> None:
    await erasure.erase_old_jobs(ledger, [it.name for it in due])


async def _delete_files(ledger: Ledger, due: list[_Aged]) -> None:
    async with ledger.batch() as batch:
        await batch.lock([it.name for it in due])
        for job_id in list(batch.jobs):
            batch.apply(FilesExpired(job_id))


async def _reduce_jobs(ledger: Ledger, due: list[_Aged]) -> None:
    await reduction.reduce_jobs(ledger.database, [it.name for it in due])


async def _erase_uploads(ledger: Ledger, due: list[_Aged]) -> None:
    await ledger.database.rows("erase_aged_uploads", asset_ids=[it.name for it in due])


async def _drop_exports(ledger: Ledger, due: list[_Aged]) -> None:
    await ledger.database.rows("drop_exports", times=[it.at for it in due], tenants=[it.tenant for it in due])


_STAGES = (
    _Stage("aged_jobs", lambda it: it.contents_days, _erase_jobs),
    _Stage("aged_files", lambda it: it.files_days, _delete_files),
    _Stage("aged_tombstones", lambda it: it.history_days, _reduce_jobs),
    _Stage("aged_uploads", lambda it: it.uploads_days, _erase_uploads),
    _Stage("aged_exports", lambda it: it.history_days and max(it.history_days, it.jobs_days or 0), _drop_exports),
)


class Retention:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._stages_left: list[_Stage] = []
        self._place = _START
        self._passed_over = 0
        self._next_round_at = 0.0

    async def step(self) -> bool:
        """Take the next page. Returns whether the round goes on."""
        if not self._stages_left:
            if time.monotonic() < self._next_round_at:
                return False
            if days := self._ledger.settings.retention.contents_days:
                await self._ledger.database.rows("drop_aged_events", age=timedelta(days))
            self._stages_left, self._passed_over = list(_STAGES), 0
        while self._stages_left:
            page = await self._expire_page(self._stages_left[0])
            if len(page) == PAGE:
                self._place = page[-1].at, page[-1].name
                return True
            self._place = _START
            del self._stages_left[0]
        self._next_round_at = time.monotonic() + min(self._passed_over * REST_SECONDS_PER_ROW, REST_SECONDS_MAX)
        return False

    async def _expire_page(self, stage: _Stage) -> list[_Aged]:
        settings, (at, name) = self._ledger.settings, self._place
        usual = stage.days(settings.retention)
        days = {tenant: stage.days(settings.retention_of(tenant)) for tenant in settings.tenants}
        shortest = min(filter(None, (usual, *days.values())), default=None)
        if shortest is None:
            return []
        rows = await self._ledger.database.rows(stage.search, at=at, name=name, age=timedelta(shortest), limit=PAGE)
        page = [_Aged(*row) for row in rows]
        due = [it for it in page if it.is_ready and (own := days.get(it.tenant, usual)) and it.age > timedelta(own)]
        if due:
            await stage.expire(self._ledger, due)
        self._passed_over += len(page) - len(due)
        return page
