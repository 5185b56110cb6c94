"""Finding and counting jobs for a person, within the caller's tenant scope."""

import re
from contextlib import suppress
from datetime import datetime
from typing import get_args

from msgspec.structs import replace

from jobrelay.ledger import browsing
from jobrelay.ledger.browsing import Selection
from jobrelay.ledger.dead_letters import DeadLetter
from jobrelay.ledger.reads import JobFilter
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.names import ULID_PATTERN
from jobrelay.schemas.records import AssetRow, JobRecord
from jobrelay.schemas.states import State
from jobrelay.schemas.views import ApiKey, Job, Page
from jobrelay.service.access import require_operator, visible_tenant
from jobrelay.service.services import Services

COUNT_MAX = 10_000
RETRIES_MAX = 500
PAGE = 50
# How much of an input, a payload or a record is shown.
EXCERPT_CHARS = 20_000

# A job's reviews and its completion event carry its ULID.
_OF_A_JOB = re.compile(rf"(?:(?:job|evt|rev)_)?({ULID_PATTERN})(?:_\d+)?")


def _scoped(caller: ApiKey, selection: Selection) -> Selection:
    return replace(selection, tenant=visible_tenant(caller, selection.tenant))


class Browsing:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._database = services.ledger.database

    async def page(self, caller: ApiKey, selection: Selection, cursor: str | None) -> Page[Job]:
        states = [selection.state] if selection.state else []
        wanted = JobFilter(tenant=selection.tenant, provider=selection.provider, route=selection.route, states=states)
        before = min(filter(None, (cursor, selection.end_id)), default=None)
        page = await self._services.jobs.list_jobs(caller, wanted, before, PAGE + 1)
        jobs = [job for job in page.items if job.job_id >= (selection.first_id or "")]
        return Page(jobs[:PAGE], jobs[PAGE - 1].job_id if len(jobs) > PAGE else None)

    async def counts(self, caller: ApiKey, selection: Selection) -> dict[State, int]:
        """A count above `COUNT_MAX` means only that there are more than that."""
        selection = _scoped(caller, selection)
        return {
            state: await browsing.count_jobs(self._database, replace(selection, state=state), COUNT_MAX + 1)
            for state in get_args(State)
        }

    async def nth_newest(self, caller: ApiKey, selection: Selection, count: int) -> datetime | None:
        """Return the creation time of the job that has `count` newer ones."""
        return await browsing.nth_newest(self._database, _scoped(caller, selection), count)

    async def search(self, caller: ApiKey, text: str) -> list[Job] | AssetRow:
        """Find the jobs that an id of any kind belongs to, or the upload that it names."""
        jobs = self._services.jobs
        with suppress(Refusal):
            if ours := _OF_A_JOB.fullmatch(text):
                return await jobs.explain([await jobs.get(caller, f"job_{ours[1]}")])
            asset = await self._services.assets.get(caller, text)
            return await jobs.explain([await jobs.get(caller, asset.job_id)]) if asset.job_id else asset
        found: dict[str, Job] = {}
        for wanted in (JobFilter(provider_job_id=text), JobFilter(request_key=text), JobFilter(source_id=text)):
            found |= {job.job_id: job for job in (await jobs.list_jobs(caller, wanted, None, PAGE)).items}
        return [found[job_id] for job_id in sorted(found, reverse=True)]

    async def retryable(self, caller: ApiKey, selection: Selection, job_ids: list[str] | None) -> list[str]:
        """List the jobs that can be retried and have no retry yet, newest first, up to `RETRIES_MAX` + 1."""
        return await browsing.retryable(self._database, _scoped(caller, selection), job_ids, RETRIES_MAX + 1)

    async def successors(self, job: JobRecord) -> dict[str, str]:
        return await browsing.successors(self._database, job.row.job_id)

    async def input_of(self, job: JobRecord) -> str | None:
        return await browsing.input_start(self._database, job.row.job_id, EXCERPT_CHARS + 1)

    async def open_reviews(self, caller: ApiKey) -> int:
        return await browsing.count_open_reviews(self._database, visible_tenant(caller, None), COUNT_MAX + 1)

    async def dead_letters(self, caller: ApiKey, cursor: int | None) -> Page[DeadLetter]:
        require_operator(caller, "see dead letters")
        letters = await browsing.newest_dead_letters(self._database, cursor, PAGE + 1, EXCERPT_CHARS + 1)
        return Page(letters[:PAGE], str(letters[PAGE - 1].id) if len(letters) > PAGE else None)
