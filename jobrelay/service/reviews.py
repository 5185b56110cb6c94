"""The review queue: what jobrelay will not guess at."""

import re

from jobrelay.ledger import reads
from jobrelay.ledger.database import BadData
from jobrelay.ledger.events import jobs_by_provider_id
from jobrelay.ledger.ledger import Ledger
from jobrelay.lifecycle.facts import ReviewResolved
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.names import ULID_PATTERN
from jobrelay.schemas.observation import Observation
from jobrelay.schemas.records import JobRecord, ReviewRow
from jobrelay.schemas.render import render_review
from jobrelay.schemas.requests import ReviewDecision
from jobrelay.schemas.views import ApiKey, Page, Review
from jobrelay.service.access import may_see, require_operator, visible_tenant
from jobrelay.service.providers import Providers
from jobrelay.service.submission import Submission

_REVIEW_ID = re.compile(rf"rev_({ULID_PATTERN})_\d+")


def _review_in(job: JobRecord | None, review_id: str) -> ReviewRow | None:
    return next((review for review in job.reviews if review.review_id == review_id), None) if job else None


class Reviews:
    def __init__(self, ledger: Ledger, providers: Providers, submission: Submission) -> None:
        self._submission = submission
        self._ledger = ledger
        self._database = ledger.database
        self._providers = providers

    async def list_reviews(
        self, caller: ApiKey, tenant: str | None, resolved: bool, cursor: str | None, limit: int
    ) -> Page[Review]:
        ids = await reads.list_review_ids(self._database, visible_tenant(caller, tenant), resolved, cursor, limit + 1)
        jobs = await reads.load_jobs(self._database, [job_id for _, job_id in ids[:limit]])
        reviews = [
            render_review(jobs[job_id], review, for_operator=caller.operator)
            for review_id, job_id in ids[:limit]
            if (review := _review_in(jobs.get(job_id), review_id))
        ]
        return Page(reviews, ids[limit - 1][0] if len(ids) > limit else None)

    async def get(self, caller: ApiKey, review_id: str) -> Review:
        return render_review(*await self._find(caller, review_id), for_operator=caller.operator)

    async def resolve(self, caller: ApiKey, review_id: str, decision: ReviewDecision) -> Review:
        job, review = await self._find(caller, review_id)
        seen = corrected = None
        if decision.action == "bind" and review.reason == "replay_differs":
            corrected = None if review.resolution else await self._correct(job, review)
        elif decision.action == "bind":
            seen = await self._read_for_binding(caller, job, decision.provider_job_id)
        elif decision.provider_job_id:
            raise Refusal(400, "invalid_request", "Only `bind` takes a provider_job_id.")
        by = f"{caller.key_id} ({caller.tenant})"
        try:
            await self._ledger.apply(
                ReviewResolved(job.row.job_id, review_id, decision.action, by, decision.reason, seen, corrected)
            )
        except BadData:
            if seen:
                await self._check_free(job, seen.provider_job_id)
            raise
        return await self.get(caller, review_id)

    async def _correct(self, job: JobRecord, review: ReviewRow) -> str:
        result = review.result or await self._providers.read_for(job, job.row.provider_job_id or "")
        return (await self._submission.correct(job, result)).job.row.job_id

    async def _find(self, caller: ApiKey, review_id: str) -> tuple[JobRecord, ReviewRow]:
        parts = _REVIEW_ID.fullmatch(review_id)
        job_id = f"job_{parts[1]}" if parts else ""
        job = (await reads.load_jobs(self._database, [job_id])).get(job_id)
        review = _review_in(job, review_id)
        if job is None or review is None or not may_see(caller, review.tenant):
            raise Refusal(404, "review_not_found", f"There is no review {review_id[:80]}.")
        return job, review

    async def _read_for_binding(self, caller: ApiKey, job: JobRecord, provider_job_id: str | None) -> Observation:
        require_operator(caller, "bind a job to a provider job")
        if provider_job_id is None:
            raise Refusal(400, "invalid_request", "`bind` needs a provider_job_id.")
        await self._check_free(job, provider_job_id)
        return await self._providers.read_for(job, provider_job_id)

    async def _check_free(self, job: JobRecord, provider_job_id: str) -> None:
        owners = await jobs_by_provider_id(self._database, [(job.row.provider, provider_job_id)])
        if owners and provider_job_id != job.row.provider_job_id:
            owner = next(iter(owners.values()))
            raise Refusal(409, "provider_job_taken", f"{provider_job_id} is already bound, to {owner}.")
