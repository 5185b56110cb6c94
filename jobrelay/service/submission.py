"""Making jobs: new, adopted or retried. Each is committed before any provider is paid."""

import asyncio
import logging
import re
from collections.abc import Sequence
from typing import get_args

from msgspec.structs import replace

from jobrelay.adapters.addresses import Addresses
from jobrelay.adapters.base import Adapter
from jobrelay.adapters.types import ProviderJob
from jobrelay.ledger import groups, reads, routes
from jobrelay.ledger.creation import Created, NewJob
from jobrelay.ledger.database import BadData, Database
from jobrelay.ledger.events import jobs_by_provider_id, parked_adoption
from jobrelay.ledger.ledger import Ledger
from jobrelay.ledger.reads import JobFilter
from jobrelay.ledger.reduction import reduced_among
from jobrelay.lifecycle.routing import choose_targets, shadow_for
from jobrelay.lifecycle.rules.sending import result_to_refetch
from jobrelay.schemas.actions import Action
from jobrelay.schemas.errors import JobrelayError, Refusal
from jobrelay.schemas.identity import UNKNOWN_MODEL
from jobrelay.schemas.inputs import check_after_marks, referenced_assets
from jobrelay.schemas.new_rows import check_same_request, erased, requested_row, successor_row
from jobrelay.schemas.observation import Adoption, Observation
from jobrelay.schemas.records import JobRecord, JobRow, KeyKind, Target, WebhookFilter
from jobrelay.schemas.requests import JobRequest, KeyedJobRequest
from jobrelay.schemas.states import IfUncertain
from jobrelay.schemas.text import JsonText
from jobrelay.schemas.views import ApiKey
from jobrelay.service.access import may_see, require_adopter
from jobrelay.service.actions import unless_routine
from jobrelay.service.providers import Providers
from jobrelay.workers.account import Account
from jobrelay.workers.notifier import check_callback_url
from jobrelay.workers.orders import files_to_send
from jobrelay.workers.ownership import refuse_others_models, refuse_others_resources

log = logging.getLogger(__name__)

CREATES_AT_ONCE = 250
KEY_KINDS = len(get_args(KeyKind))
_TRACEPARENT = re.compile(r"00-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")


class Submission:
    def __init__(self, ledger: Ledger, providers: Providers) -> None:
        self._ledger = ledger
        self._providers = providers

    async def create(
        self,
        caller: ApiKey,
        request: JobRequest,
        key_header: str | None,
        *,
        traceparent: str | None = None,
        webhook: WebhookFilter | None = None,
        if_uncertain: IfUncertain | None = None,
    ) -> Created:
        """With `webhook`, the callback is in Replicate's format. `if_uncertain` is the interface's own default."""
        row, job_input = requested_row(caller.tenant, request, key_header)
        row.webhook = webhook
        row.traceparent = traceparent if traceparent and _TRACEPARENT.fullmatch(traceparent) else None
        if request.callback_url:
            check_callback_url(request.callback_url, self._ledger.settings.callbacks)
        if request.provider_job_id:
            return await self._adopt(
                caller, self._providers.account(row.provider, row.tenant), row, request.provider_job_id
            )
        created = await self._send(row, job_input or "", if_uncertain)
        if created.is_new and row.route:
            await self._shadow(created.job.row, job_input or "", request.shadow_safe)
        return created

    async def create_many(
        self, caller: ApiKey, requests: Sequence[KeyedJobRequest], traceparent: str | None
    ) -> list[Created | Refusal]:
        """Each is created or refused by itself. After an outage the caller sends them all again, under their keys."""

        async def create(request: KeyedJobRequest) -> Created | Refusal:
            try:
                return await self.create(caller, request.without_key(), request.key, traceparent=traceparent)
            except Refusal as refusal:
                return refusal
            except BadData as error:
                return Refusal(400, "invalid_request", str(error))

        results = []
        for start in range(0, len(requests), CREATES_AT_ONCE):
            results += await asyncio.gather(*map(create, requests[start : start + CREATES_AT_ONCE]))
        return results

    async def _send(
        self, row: JobRow, job_input: JsonText, if_uncertain: IfUncertain | None = None, action: Action | None = None
    ) -> Created:
        try:
            settings = self._ledger.settings  # A reload may replace them at any await.
            if row.route:
                row.targets = self._targets(row.route, row)
                row.provider, row.model = row.targets[0].provider, row.targets[0].model
            await check_sendable(self._ledger, self._providers, row, job_input)
            of_route = settings.routes[row.route].if_uncertain if row.route else None
            row.if_uncertain = (
                row.if_uncertain or of_route or settings.providers[row.provider].if_uncertain or if_uncertain
            )
        except Refusal:
            # A repeat must find its job, even if the route, the files or the earlier job have changed since.
            if not await self._holder(row.tenant, row.key_kind, row.request_key):
                raise
        return await self._record(NewJob(row, job_input, action=action))

    def _targets(self, name: str, row: JobRow) -> tuple[Target, ...]:
        settings = self._ledger.settings
        route = settings.routes.get(name)
        usable = [it for it in route.targets if settings.providers[it.provider].serves(row.tenant)] if route else []
        if targets := choose_targets(usable, row.tenant, row.request_key):
            return targets
        raise Refusal(400, "route_unknown", f"No route named {name[:80]!r} is set up for this tenant.")

    async def _shadow(self, row: JobRow, job_input: JsonText, shadow_safe: bool | None) -> None:
        """A shadow that cannot be made is left out: it must never cost the caller its own job."""
        database, route = self._ledger.database, self._ledger.settings.routes.get(row.route or "")
        if route is None or route.shadow is None or (twin := shadow_for(row, route, shadow_safe)) is None:
            return
        try:
            await check_sendable(self._ledger, self._providers, twin, job_input)
            if await routes.spend_shadow_budget(database, row.route or "", route.shadow.jobs_per_day_max):
                await self._record(NewJob(twin, job_input))
        except JobrelayError as error:
            log.warning("%s has no shadow: %s", row.job_id, error)

    async def _record(self, job: NewJob) -> Created:
        created = await self._ledger.create(job)
        if created.job.row.corrected_by:
            created = Created(await self._as_corrected(created.job), is_new=False)
        check_same_request(created.job.row, job.row)
        return created

    async def _as_corrected(self, job: JobRecord) -> JobRecord:
        """A correction stands in for its job, even once retention has erased that job."""
        while job_id := job.row.corrected_by:
            if not (found := await reads.load_jobs(self._ledger.database, [job_id])):
                raise erased(job_id)
            job = found[job_id]
        return job

    async def _adopt(self, caller: ApiKey, account: Account, row: JobRow, provider_job_id: str) -> Created:
        require_adopter(caller, account.adapter.account.adopt_into)
        if owner := await self._owner(caller, row.provider, provider_job_id):
            return owner
        seen = await self._read_to_adopt(caller, account.adapter, row, provider_job_id)
        action = unless_routine(caller, "job.adopt", row.tenant, row.job_id, provider=row.provider)
        try:
            return await self._record(NewJob(row, adopted=seen, action=action))
        except BadData:
            if owner := await self._owner(caller, row.provider, provider_job_id):
                return owner
            raise

    async def _read_to_adopt(self, caller: ApiKey, adapter: Adapter, row: JobRow, provider_job_id: str) -> Observation:
        """Also fill in what the request leaves open and the job's webhook URL says."""
        adoption = await parked_adoption(self._ledger.database, row.provider, provider_job_id) or Adoption()
        if row.model == UNKNOWN_MODEL:
            row.model = adoption.model or adapter.account.default_model or UNKNOWN_MODEL
        record = await self._providers.read(row.provider, ProviderJob(provider_job_id, row.model))
        adoption = Addresses(self._ledger.settings, adapter).adoption(record.webhook_url or "", record) or adoption
        row.model = record.observation.model or row.model
        if adoption.tenant in (None, row.tenant):
            row.user = row.user or adoption.user
            row.metadata = adoption.metadata if adoption.metadata and row.metadata == "{}" else row.metadata
        elif not caller.operator:
            raise Refusal(409, "provider_job_taken", "This provider job's webhook URL names another tenant.")
        return record.observation

    async def _owner(self, caller: ApiKey, provider: str, provider_job_id: str) -> Created | None:
        database = self._ledger.database
        job_ids = list((await jobs_by_provider_id(database, [(provider, provider_job_id)])).values())
        if not job_ids:
            return None
        job = (await reads.load_jobs(database, job_ids)).get(job_ids[0])
        tenant = job.row.tenant if job else (await reduced_among(database, job_ids))[job_ids[0]]
        if not may_see(caller, tenant):
            raise Refusal(409, "provider_job_taken", "This provider job belongs to another tenant's job.")
        job = job and await self._as_corrected(job)
        if job is None or job.row.erased_at:
            raise erased(job.row.job_id if job else job_ids[0])
        return Created(job, is_new=False)

    async def retry(self, job: JobRecord, caller: ApiKey) -> Created:
        """Its key comes from the job that it repeats, so asking twice pays once."""
        old = job.row
        if old.corrected_by and not await self._holder(old.tenant, "retry", f"retry:{old.job_id}"):
            job = await self._as_corrected(job)
            if not (job.row.is_retryable or job.row.erased_at):
                return Created(job, is_new=False)  # It has the result, so nothing is paid again.
            old = job.row
        if old.erased_at:
            raise erased(old.job_id)
        if old.shadow_of:
            raise Refusal(409, "not_retryable", "A shadow is not retried: it is there to show how its provider does.")
        if not old.is_retryable:
            detail = f"Only a job that failed, was canceled or lost files can be retried; this one is {old.state}."
            raise Refusal(409, "not_retryable", detail)
        job_input = await reads.job_input(self._ledger.database, old.job_id)
        if job_input is None:
            raise Refusal(
                409, "not_retryable", "This job's input is not known: it was adopted, or recovered without it."
            )
        row = successor_row(old, "retry")
        row.after = old.after and await self._latest_try(old.tenant, old.after)
        if after_all := old.after_all:
            earlier = () if after_all.group else after_all.jobs
            row.after_all = replace(after_all, jobs=tuple([await self._latest_try(old.tenant, it) for it in earlier]))
        action = unless_routine(caller, "job.retry", old.tenant, old.job_id, new_job=row.job_id)
        if result := result_to_refetch(job, self._ledger.policy_of(old.provider)):
            return await self._record(NewJob(row, job_input, adopted=result, action=action))
        return await self._send(row, job_input, action=action)

    async def _latest_try(self, tenant: str, job_id: str) -> str:
        """A retried step comes after the retry or correction of its earlier job, or it would only fail as it did."""
        kinds: tuple[KeyKind, ...] = ("retry", "correction")
        for kind in kinds:
            if later := await self._holder(tenant, kind, f"{kind}:{job_id}"):
                return await self._latest_try(tenant, later)
        return job_id

    async def _holder(self, tenant: str, kind: KeyKind, key: str) -> str | None:
        database = self._ledger.database
        job_ids = await reads.list_job_ids(database, JobFilter(tenant=tenant, request_key=key), None, KEY_KINDS)
        jobs = await reads.load_jobs(database, job_ids)
        return next((job_id for job_id, job in jobs.items() if job.row.key_kind == kind), None)


async def check_sendable(ledger: Ledger, providers: Providers, row: JobRow, job_input: JsonText) -> None:
    adapter = providers.account(row.provider, row.tenant).adapter
    adapter.check_model(row.model)
    if row.route is None:  # A route's models are the operator's choice.
        refuse_others_models(ledger.settings.facade, row.tenant, row.model)
    # A mapping may change the input, and then the provider's first refusal tells the quota.
    row.quota = None if row.targets and row.targets[0].input else adapter.quota_of(row.model, job_input)
    has_after = bool(row.after or row.after_all)
    check_after_marks(job_input, has_after=has_after)
    if has_after:
        users = await _users_of_earlier_jobs(ledger.database, row)
        row.user = row.user or (users.pop() if len(users) == 1 else None)
    await refuse_others_resources(ledger.database, adapter, row.tenant, job_input)
    if asset_ids := referenced_assets(job_input):
        await files_to_send(ledger.settings, ledger.database, adapter, row, asset_ids)
    elif not has_after and row.targets is None:
        adapter.check_input(row.model, job_input)


async def _users_of_earlier_jobs(database: Database, row: JobRow) -> set[str | None]:
    """Check what the job comes after. A group must be closed first, so that no two groups can wait for each other."""
    if row.after_all and (group := row.after_all.group):
        if await groups.closing(database, row.tenant, group) is None:
            raise Refusal(409, "group_open", f"`after` names the group {group!r}, which is not closed. Close it first.")
        return await groups.users(database, row.tenant, group)
    found = await reads.load_jobs(database, list(row.earlier_ids))
    for job_id in row.earlier_ids:
        earlier = found.get(job_id)
        if earlier is None or earlier.row.tenant != row.tenant or earlier.row.shadow_of:
            raise Refusal(400, "earlier_job_not_found", f"`after` names {job_id}, and the tenant has no such job.")
    return {job.row.user for job in found.values()}
