"""Searches a provider's list of jobs for lost creates, and tells how far that list is known to reach.

All times here are on the provider's own clock. An outage leaves many creates uncertain at once, so searches that wait
together share their passes over the list. On a busy account a pass is many pages, so each covers only searches of about
the same time, a long span is read in parts side by side, and a page that fails is asked for again.
"""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import aclosing, suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import TypeVar
from weakref import WeakValueDictionary

from msgspec import Struct

from jobrelay.adapters.types import Record, Unreadable
from jobrelay.ledger.database import Database
from jobrelay.ledger.events import jobs_by_provider_id
from jobrelay.net.http import CallFailed
from jobrelay.runtime.batching import Batcher
from jobrelay.schemas.errors import Unavailable
from jobrelay.schemas.text import JsonText
from jobrelay.workers.account import Account
from jobrelay.workers.matching import InputIndex

Result = TypeVar("Result")

PAGES_MAX = 2000
PAGE_TRIES = 15
PAGE_RETRY_SECONDS = 1
# Searches share a pass if their spans end within one period of this length.
PASS_SECONDS = 60
# A span with more pages than this is split. Its parts overlap, since a provider may round their ends.
PAGES_UNSPLIT, PARTS, OVERLAP = 5, 16, timedelta(seconds=1)
SEARCHES_PER_PASS = 10_000
OFFSET_PAGES_MAX = 5
OFFSET_SPAN = timedelta(days=1)
# A list is asked for records up to this far ahead, which stands for "from then on".
ONWARDS = timedelta(days=2)


class Search(Struct):
    where: str
    after: datetime
    before: datetime
    may_be_it: Callable[[Record], bool]
    needs_cover: bool
    late: timedelta = timedelta()  # The list is read this far past `before` too, with no need to be complete there.
    input: JsonText | None = None
    hits: list[Record] = []
    # The list showed a job from after `before`, and only then was searched. So it cannot merely be lagging.
    is_covered: bool = False

    @property
    def until(self) -> datetime:
        return self.before + self.late


class Searcher:
    def __init__(self, account: Account, database: Database) -> None:
        self._account = account
        self._database = database
        self._passes = WeakValueDictionary[tuple[str, float], Batcher[Search, Search]]()
        self.clock_offset = Batcher[str, timedelta | None](self._clock_offsets)
        self._offset: timedelta | None = None
        self._offset_stale_at = 0.0

    async def search(self, search: Search) -> Search:
        period = search.where, search.before.timestamp() // PASS_SECONDS
        return await self._passes.setdefault(period, Batcher(self._search_together, SEARCHES_PER_PASS)).submit(search)

    def lists_of(self, models: Iterable[str]) -> dict[str, str]:
        """Each list that shows jobs of these models, and a model under which its jobs can be read."""
        lists = {}
        for model in models:
            with suppress(Unreadable):  # The settings no longer describe this model.
                if where := self._account.adapter.where_to_find(model, None):
                    lists[where] = model
        return lists

    async def _clock_offsets(self, wheres: list[str]) -> list[timedelta | None]:
        """How far the provider's clock is ahead of the ledger's at most. None until a list shows a job of ours."""
        for where in set(wheres):
            if time.monotonic() >= self._offset_stale_at and (offset := await self._measure_offset(where)) is not None:
                self._offset = offset
                self._offset_stale_at = time.monotonic() + self._account.adapter.policy.timing.settle_seconds
        return [self._offset] * len(wheres)

    async def _measure_offset(self, where: str) -> timedelta | None:
        """Each job was created after we sent it, so the smallest difference is the closest bound."""
        now, pages_read = datetime.now(UTC), 0
        async with aclosing(self.pages(where, now - OFFSET_SPAN, now + ONWARDS)) as pages:
            async for page in pages:
                sent = await self._sent_times(page)
                offsets = [
                    record.created_at - sent_at
                    for record in page
                    if record.created_at and (sent_at := sent.get(record.observation.provider_job_id))
                ]
                if offsets or (pages_read := pages_read + 1) >= OFFSET_PAGES_MAX:
                    return min(offsets, default=None)
        return None

    async def _search_together(self, searches: list[Search]) -> list[Search]:
        where = searches[0].where
        await self._check_cover(where, [search for search in searches if search.needs_cover])
        index = InputIndex((search, search.input) for search in searches)
        for after, before in _merged([(search.after, search.until) for search in searches]):
            if await self._read_span(where, index, after, before, is_part=False):
                continue
            # A long pass is worth making only once it can prove an absence. Its span is read again after that check.
            if early := [it for it in searches if it.needs_cover and not it.is_covered and after <= it.after <= before]:
                coverable_at = max(it.before for it in early) - (self._offset or timedelta()) + OVERLAP
                await asyncio.sleep((coverable_at - datetime.now(UTC)).total_seconds())
                await insisting(partial(self._check_cover, where, early))
            step = (before - after) / PARTS
            parts = ((after + step * it - OVERLAP, after + step * (it + 1) + OVERLAP) for it in range(PARTS))
            reads = (self._read_span(where, index, *part, is_part=True) for part in parts)
            for outcome in await asyncio.gather(*reads, return_exceptions=True):
                if isinstance(outcome, BaseException):
                    raise outcome
        return searches

    async def _read_span(
        self, where: str, index: InputIndex[Search], after: datetime, before: datetime, *, is_part: bool
    ) -> bool:
        """Add each search's hits in this span. Returns False as soon as it turns out to be worth splitting."""
        pages_left = PAGES_UNSPLIT if self._account.adapter.traits.lists_by_time and not is_part else math.inf
        async with aclosing(self.pages(where, after, before, is_part=is_part)) as pages:
            async for page in pages:
                if (pages_left := pages_left - 1) < 0:
                    return False
                bound = await insisting(partial(self._sent_times, page))
                for record in (it for it in page if it.observation.provider_job_id not in bound):
                    await asyncio.sleep(0)  # Like inputs take long to compare, and leases must be renewed meanwhile.
                    for search in index.narrowed(record):
                        is_later = record.created_at is not None and record.created_at > search.until
                        if not is_later and search.may_be_it(record):
                            search.hits.append(record)
        return True

    async def _sent_times(self, records: list[Record]) -> dict[str, datetime | None]:
        """When we sent those that our creates made. An adopted job is not among them, since it may be a lost create."""
        ids = [record.observation.provider_job_id for record in records]
        return dict(await self._database.rows("made_by_our_creates", provider=self._account.name, ids=ids))

    async def _check_cover(self, where: str, searches: list[Search]) -> None:
        if not searches:
            return
        ends = [search.before for search in searches]
        async with aclosing(self.pages(where, min(ends), max(ends) + ONWARDS)) as pages:
            async for page in pages:
                times = [record.created_at for record in page if record.created_at]
                for search in searches:
                    search.is_covered |= any(created_at >= search.before for created_at in times)
                is_newest_first = len(times) > 1 and times[0] > times[-1]
                if is_newest_first or all(search.is_covered for search in searches):
                    return

    async def pages(
        self, where: str, after: datetime, before: datetime, *, is_part: bool = False
    ) -> AsyncGenerator[list[Record]]:
        cursor = None
        for _ in range(PAGES_MAX):
            read = partial(self._account.paced, partial(self._account.adapter.find, where, after, before, cursor))
            listing = await (read() if cursor is None and not is_part else insisting(read))
            yield listing.records
            if (cursor := listing.next_cursor) is None:
                return
        raise CallFailed(f"The provider's list for that time has over {PAGES_MAX} pages.")


async def insisting(read: Callable[[], Awaitable[Result]]) -> Result:
    """Outlast a short outage of the provider or the ledger, so that the pages before this one were not read in vain."""
    for _ in range(PAGE_TRIES - 1):
        with suppress(CallFailed, Unavailable):
            return await read()
        await asyncio.sleep(PAGE_RETRY_SECONDS)
    return await read()


async def unclaimed(
    database: Database, provider: str, records: list[Record], job_id: str | None = None
) -> list[Record]:
    """Those that are bound to no job, or to this one."""
    ids = [(provider, record.observation.provider_job_id) for record in records]
    owners = await jobs_by_provider_id(database, ids)
    return [record for record, key in zip(records, ids, strict=True) if owners.get(key, job_id) == job_id]


def _merged(spans: list[tuple[datetime, datetime]]) -> list[tuple[datetime, datetime]]:
    merged: list[tuple[datetime, datetime]] = []
    for after, before in sorted(spans):
        if merged and after <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(before, merged[-1][1])
        else:
            merged.append((after, before))
    return merged
