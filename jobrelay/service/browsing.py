"""Finding and counting jobs for a person, within the caller's tenant scope."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import get_args

from msgspec.structs import replace

from jobrelay.ledger import browsing, budgets, reads
from jobrelay.ledger.browsing import GroupSummary, Selection
from jobrelay.ledger.budgets import Limit, Use
from jobrelay.ledger.dead_letters import DeadLetter
from jobrelay.ledger.events import jobs_by_provider_id
from jobrelay.ledger.reads import JobFilter
from jobrelay.ledger.reduction import reduced_among
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.names import ULID_PATTERN
from jobrelay.schemas.records import AssetRow, JobRecord
from jobrelay.schemas.states import State
from jobrelay.schemas.views import ApiKey, Job, Page, Review
from jobrelay.service.access import may_see, require_operator, visible_tenant
from jobrelay.service.paging import page_of
from jobrelay.service.services import Services

COUNT_MAX = 10_000
RETRIES_MAX = 500
PAGE = 50
GROUPS = 20
GROUPED_JOBS_READ_MAX = 50_000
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
        job_ids = await browsing.job_ids(self._database, _scoped(caller, selection), cursor, PAGE + 1)
        page = page_of(job_ids, PAGE)
        return Page(await self._services.jobs.explain(await self._load(page.items)), page.next_cursor)

    async def _load(self, job_ids: list[str]) -> list[JobRecord]:
        found = await reads.load_jobs(self._database, job_ids)
        return [found[job_id] for job_id in job_ids if job_id in found]

    async def job(self, caller: ApiKey, job_id: str) -> JobRecord:
        try:
            return await self._services.jobs.get(caller, job_id)
        except Refusal:
            await self._refuse_if_reduced(caller, job_id)
            raise

    async def _refuse_if_reduced(self, caller: ApiKey, any_id: str) -> None:
        """Later jobs and the action log still link to a job that retention has reduced, so say where it went."""
        if ours := _OF_A_JOB.fullmatch(any_id):
            for job_id, tenant in (await reduced_among(self._database, [f"job_{ours[1]}"])).items():
                if may_see(caller, tenant):
                    raise Refusal(404, "job_not_found", f"{job_id} was erased, and retention has removed its history.")

    async def newest(self, caller: ApiKey, selection: Selection) -> Job | None:
        job_ids = await browsing.job_ids(self._database, _scoped(caller, selection), None, 1)
        return next(map(self._services.jobs.render, await self._load(job_ids)), None)

    async def counts(self, caller: ApiKey, selection: Selection) -> dict[State, int]:
        """Count the jobs of every state. A count above `COUNT_MAX` means only that there are more than that."""
        selection = _scoped(caller, selection)
        return {it: await browsing.count_jobs(self._database, selection, it, COUNT_MAX + 1) for it in get_args(State)}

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
        for field in ("provider_job_id", "request_key", "source_id", "user", "group"):
            wanted = replace(JobFilter(), **{field: text})
            found |= {job.job_id: job for job in (await jobs.list_jobs(caller, wanted, None, PAGE)).items}
        if not found:
            await self._refuse_if_reduced(caller, text)
        return [found[job_id] for job_id in sorted(found, reverse=True)]

    async def retryable(
        self, caller: ApiKey, selection: Selection, chosen: list[str] | None, *, are_retries: bool | None
    ) -> list[JobRecord]:
        """List the jobs that can be retried and have no retry yet, newest first, up to `RETRIES_MAX` + 1."""
        selection = _scoped(caller, selection)
        return await self._load(
            await browsing.retryable(self._database, selection, chosen, are_retries, RETRIES_MAX + 1)
        )

    async def groups(self, caller: ApiKey, cursor: str | None) -> Page[GroupSummary]:
        """List the groups that have an open or a recent job. Their figures stop above `COUNT_MAX` jobs."""
        tenant = visible_tenant(caller, None)
        found = await browsing.recent_groups(
            self._database, tenant, cursor, GROUPS + 1, jobs_read=GROUPED_JOBS_READ_MAX, count_max=COUNT_MAX + 1
        )
        return page_of(found, GROUPS, lambda it: it.newest_id)

    async def budgets(self, caller: ApiKey, users: Sequence[tuple[str, str]]) -> dict[Limit, Use]:
        """Return the use of the budgets in the settings, and of these users' own, as far as the caller may see."""
        limits = [*budgets.in_settings(self._services.settings), *await browsing.budgets_of(self._database, users)]
        seen = [it for it in limits if (caller.operator if it.provider else may_see(caller, it.tenant))]
        return await budgets.uses(self._database, seen)

    async def taken_candidates(self, reviews: Sequence[Review]) -> dict[tuple[str, str], str]:
        """Return the job that has each candidate which is no longer free, by account and provider job."""
        named = [(it.provider, candidate.provider_job_id) for it in reviews for candidate in it.candidates or ()]
        return await jobs_by_provider_id(self._database, named)

    async def successors(self, job: JobRecord) -> dict[str, str]:
        return await browsing.successors(self._database, job.row.job_id)

    async def input_of(self, job: JobRecord) -> str | None:
        return await browsing.input_start(self._database, job.row.job_id, EXCERPT_CHARS + 1)

    async def open_reviews(self, caller: ApiKey) -> int:
        return await browsing.count_open_reviews(self._database, visible_tenant(caller, None), COUNT_MAX + 1)

    async def dead_letters(self, caller: ApiKey, cursor: int | None) -> Page[DeadLetter]:
        require_operator(caller, "see dead letters")
        letters = await browsing.newest_dead_letters(self._database, cursor, PAGE + 1, EXCERPT_CHARS + 1)
        return page_of(letters, PAGE, lambda it: it.id)
