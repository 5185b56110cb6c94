"""The review queue: what jobrelay will not guess at."""

import asyncio
import re
from collections import Counter
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from typing import get_args

from msgspec.structs import replace

from jobrelay.adapters.types import Record
from jobrelay.ledger import reads
from jobrelay.ledger.corrections import make_correction
from jobrelay.ledger.database import BadData
from jobrelay.ledger.events import jobs_by_provider_id
from jobrelay.ledger.ledger import Ledger
from jobrelay.ledger.reads import ReviewFilter
from jobrelay.lifecycle.decide import decide
from jobrelay.lifecycle.facts import ReviewResolved
from jobrelay.net.tokens import WebhookTokens
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.names import ULID_PATTERN
from jobrelay.schemas.observation import Observation
from jobrelay.schemas.records import JobRecord, ReviewRow
from jobrelay.schemas.render import render_review
from jobrelay.schemas.requests import BulkDecision, ReviewDecision
from jobrelay.schemas.states import ReviewAction
from jobrelay.schemas.views import ActionCost, ApiKey, BulkOutcome, Page, Review, ReviewPreview, Unresolved
from jobrelay.service.access import may_see, require_operator, visible_tenant
from jobrelay.service.actions import by_caller
from jobrelay.service.paging import page_of
from jobrelay.service.providers import Providers
from jobrelay.workers.matching import has_other_input, has_same_input, names
from jobrelay.workers.orders import load_input

REVIEWS_AT_ONCE = 250
BINDS_AT_ONCE = 8  # Each waits for a read at the provider.

_UNBOUND: tuple[ReviewAction, ...] = ("resend", "fail", "dismiss")  # These need no provider job.
_REVIEW_ID = re.compile(rf"rev_({ULID_PATTERN})_\d+")

Found = tuple[JobRecord, ReviewRow]


def _job_id_of(review_id: str) -> str:
    return f"job_{parts[1]}" if (parts := _REVIEW_ID.fullmatch(review_id)) else ""


def _not_found(review_id: str) -> Refusal:
    return Refusal(404, "review_not_found", f"There is no review {review_id[:80]}.")


def _has_candidate(job: JobRecord, provider_job_id: str) -> bool:
    candidates = (it for review in job.reviews if review.resolution is None for it in review.candidates)
    return any(it.provider_job_id == provider_job_id for it in candidates)


class Reviews:
    def __init__(self, ledger: Ledger, providers: Providers) -> None:
        self._ledger = ledger
        self._database = ledger.database
        self._providers = providers
        self._tokens = WebhookTokens(*ledger.settings.secret_keys)

    async def list_reviews(
        self, caller: ApiKey, wanted: ReviewFilter, resolved: bool, cursor: str | None, limit: int
    ) -> Page[Review]:
        ids = await self._matching(caller, wanted, resolved, cursor, limit)
        found = await self._load(caller, ids.items)
        return Page([render_review(*it, for_operator=caller.operator) for it in found.values()], ids.next_cursor)

    async def get(self, caller: ApiKey, review_id: str) -> Review:
        return render_review(*await self._find(caller, review_id), for_operator=caller.operator)

    async def resolve(self, caller: ApiKey, review_id: str, decision: ReviewDecision) -> Review:
        await self._resolve(caller, *await self._find(caller, review_id), decision)
        return await self.get(caller, review_id)

    async def preview(self, caller: ApiKey, wanted: ReviewFilter, cursor: str | None, limit: int) -> ReviewPreview:
        """It changes nothing, and calls no provider."""
        ids = await self._matching(caller, wanted, False, cursor, limit)
        costs = {action: ActionCost() for action in get_args(ReviewAction)}
        review_ids, reasons, providers, sole_candidates = [], Counter[str](), Counter[str](), {}
        async for _, found in self._in_parts(caller, ids.items, REVIEWS_AT_ONCE):
            for job, review in found.values():
                if review.resolution:
                    continue
                review_ids.append(review.review_id)
                reasons[review.reason] += 1
                providers[job.row.provider] += 1
                if caller.operator and review.recommended == "bind" and len(review.candidates) == 1:
                    sole_candidates[review.review_id] = review.candidates[0].provider_job_id
                costs["bind"].reviews += review.review_id in sole_candidates or review.reason == "replay_differs"
                for action in _UNBOUND:
                    self._add_cost(costs[action], job, review, action)
        return ReviewPreview(review_ids, sole_candidates, reasons, providers, costs, ids.next_cursor)

    def costs(self, job: JobRecord, review_id: str) -> dict[ReviewAction, ActionCost]:
        """Say what each action but `bind` would do to an open review. One that the rules would refuse is left out."""
        costs = {action: ActionCost() for action in _UNBOUND}
        for review in job.reviews:
            if review.review_id == review_id and review.resolution is None:
                for action, cost in costs.items():
                    self._add_cost(cost, job, review, action)
        return {action: cost for action, cost in costs.items() if cost.reviews}

    def _add_cost(self, cost: ActionCost, job: JobRecord, review: ReviewRow, action: ReviewAction) -> None:
        """The rules themselves say what the action would do. Their result is not stored."""
        fact = ReviewResolved(job.row.job_id, review.review_id, action, "a preview", "a preview")
        try:
            after = decide(job, fact, datetime.now(UTC), self._ledger.policy_of(job.row.provider)).job
        except Refusal:
            return
        sends = after.task("submit") is not None and job.task("submit") is None
        cost.reviews += 1
        cost.creates += sends
        cost.may_pay_twice += sends and after.row.attempt > job.row.attempt
        cost.jobs_ended += after.row.finished_at != job.row.finished_at

    async def resolve_many(self, caller: ApiKey, bulk: BulkDecision) -> BulkOutcome:
        """Each review stands alone, so one that is refused holds up no other, and a repeat changes nothing."""
        if bulk.provider_job_ids and bulk.action != "bind":
            raise Refusal(400, "invalid_request", "Only `bind` takes provider_job_ids.")
        outcome = BulkOutcome()

        async def resolve(review_id: str, found: Found | None) -> None:
            provider_job_id = bulk.provider_job_ids.get(review_id)
            decision = ReviewDecision(action=bulk.action, reason=bulk.reason, provider_job_id=provider_job_id)
            try:
                if found is None:
                    raise _not_found(review_id)
                await self._resolve(caller, *found, decision, in_bulk=True)
            except Refusal as refusal:
                outcome.unresolved.append(Unresolved(review_id, refusal.code, str(refusal)))
            else:
                outcome.already_resolved += found[1].resolution is not None
                outcome.resolved += found[1].resolution is None

        at_once = BINDS_AT_ONCE if bulk.action == "bind" else REVIEWS_AT_ONCE
        async for review_ids, found in self._in_parts(caller, list(dict.fromkeys(bulk.review_ids)), at_once):
            await asyncio.gather(*(resolve(review_id, found.get(review_id)) for review_id in review_ids))
        outcome.unresolved.sort(key=lambda it: it.review_id)
        return outcome

    async def _resolve(
        self, caller: ApiKey, job: JobRecord, review: ReviewRow, decision: ReviewDecision, *, in_bulk: bool = False
    ) -> None:
        seen = corrected = None
        if decision.action == "bind" and review.reason == "replay_differs":
            corrected = None if review.resolution else await make_correction(self._ledger, job, review)
        elif decision.action == "bind":
            seen = await self._read_for_binding(caller, job, decision.provider_job_id, in_bulk)
        elif decision.provider_job_id:
            raise Refusal(400, "invalid_request", "Only `bind` takes a provider_job_id.")
        fact = ReviewResolved(
            job.row.job_id, review.review_id, decision.action, caller.label, decision.reason, seen, corrected
        )
        # The decision's own reason is free text, so it stays with the review, where erasure reaches it.
        details = {"decision": decision.action, "review_reason": review.reason}
        try:
            await self._ledger.apply(
                fact, by_caller(caller, "review.resolve", review.tenant, review.review_id, **details)
            )
        except BadData:
            if seen:
                await self._check_free(job, seen.provider_job_id)
            raise

    async def _matching(
        self, caller: ApiKey, wanted: ReviewFilter, resolved: bool, cursor: str | None, limit: int
    ) -> Page[str]:
        wanted = replace(wanted, tenant=visible_tenant(caller, wanted.tenant))
        return page_of(await reads.list_review_ids(self._database, wanted, resolved, cursor, limit + 1), limit)

    async def _load(self, caller: ApiKey, review_ids: list[str]) -> dict[str, Found]:
        """In the order given, without those that do not exist for this caller."""
        jobs = await reads.load_jobs(self._database, [_job_id_of(review_id) for review_id in review_ids])
        return {
            review_id: (job, review)
            for review_id in review_ids
            if (job := jobs.get(_job_id_of(review_id)))
            for review in job.reviews
            if review.review_id == review_id and may_see(caller, review.tenant)
        }

    async def _in_parts(
        self, caller: ApiKey, review_ids: list[str], size: int
    ) -> AsyncIterator[tuple[list[str], dict[str, Found]]]:
        for start in range(0, len(review_ids), size):
            part = review_ids[start : start + size]
            yield part, await self._load(caller, part)

    async def _find(self, caller: ApiKey, review_id: str) -> Found:
        if found := (await self._load(caller, [review_id])).get(review_id):
            return found
        raise _not_found(review_id)

    async def _read_for_binding(
        self, caller: ApiKey, job: JobRecord, provider_job_id: str | None, in_bulk: bool
    ) -> Observation:
        require_operator(caller, "bind a job to a provider job")
        if provider_job_id is None:
            raise Refusal(400, "invalid_request", "`bind` needs a provider_job_id.")
        await self._check_free(job, provider_job_id)
        record = await self._providers.read_for(job, provider_job_id)
        if provider_job_id != job.row.provider_job_id:
            await self._check_fits(job, record, in_bulk)
        return record.observation

    async def _check_free(self, job: JobRecord, provider_job_id: str) -> None:
        owners = await jobs_by_provider_id(self._database, [(job.row.provider, provider_job_id)])
        if owners and provider_job_id != job.row.provider_job_id:
            owner = next(iter(owners.values()))
            raise Refusal(409, "provider_job_taken", f"{provider_job_id} is already bound, to {owner}.")

    async def _check_fits(self, job: JobRecord, record: Record, in_bulk: bool) -> None:
        """A wrong bind hands one job another's result, and perhaps another tenant's."""
        provider_job_id = record.observation.provider_job_id

        def mismatch(why: str) -> Refusal:
            return Refusal(409, "provider_job_mismatch", f"{provider_job_id} is not {job.row.job_id}'s: {why}.")

        named = {names(record, create, self._tokens) for create in job.operations if create.kind == "create"}
        if True in named:
            return
        if named == {False}:
            raise mismatch("its webhook URL or reference is not this job's")
        job_input = await load_input(self._database, job.row)
        if has_other_input(record, job_input):
            raise mismatch("it has another input")
        # A search may have seen more in the provider's list than a read shows, so the candidates count as evidence.
        is_same = has_same_input(record, job_input)
        for rival in await reads.jobs_with_candidate(self._database, job.row.provider, provider_job_id):
            if rival.row.job_id == job.row.job_id or not _has_candidate(rival, provider_job_id):
                continue
            is_rivals = has_same_input(record, await load_input(self._database, rival.row))
            if is_rivals and not is_same:
                raise mismatch(f"it has the input of {rival.row.job_id}")
            if not is_same and not _has_candidate(job, provider_job_id):
                raise mismatch(f"the search found it for {rival.row.job_id}, and not for this job")
            if in_bulk and (is_rivals or not is_same):
                detail = f"{provider_job_id} may as well be {rival.row.job_id}'s. Check it, and bind it by itself."
                raise Refusal(409, "provider_job_ambiguous", detail)
