"""Making jobs: new, adopted or retried. Each is committed before any provider is paid."""

from datetime import UTC, datetime

from jobrelay.ledger import reads
from jobrelay.ledger.creation import Created, NewJob
from jobrelay.ledger.database import BadData
from jobrelay.ledger.events import jobs_by_provider_id
from jobrelay.ledger.ledger import Ledger
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.identity import DEFAULT_ACTION, UNKNOWN_MODEL, request_hash, request_key
from jobrelay.schemas.names import new_id
from jobrelay.schemas.records import JobRecord, JobRow
from jobrelay.schemas.requests import JobRequest, complete_request
from jobrelay.schemas.views import ApiKey
from jobrelay.service.access import may_see
from jobrelay.service.providers import Providers
from jobrelay.workers.account import Account


class Submission:
    def __init__(self, ledger: Ledger, providers: Providers) -> None:
        self._ledger = ledger
        self._providers = providers

    async def create(self, caller: ApiKey, request: JobRequest, key_header: str | None) -> Created:
        account = self._providers.account(request.provider, caller.tenant)
        job_input, metadata = complete_request(request)
        key_kind, key = request_key(request, key_header)
        row = JobRow(
            job_id=new_id("job"),
            tenant=caller.tenant,
            key_kind=key_kind,
            request_key=key,
            request_hash=request_hash(request),
            provider=request.provider,
            model=request.model or UNKNOWN_MODEL,
            created_at=datetime.now(UTC),
            source_id=request.source.id if request.source else None,
            source_version=request.source.version if request.source else None,
            action=request.action or DEFAULT_ACTION,
            metadata=metadata,
            deadline_seconds=request.deadline_seconds,
        )
        if request.provider_job_id:
            return await self._adopt(caller, account, row, request.provider_job_id)
        account.adapter.check_model(row.model)
        return await self._record(NewJob(row, job_input))

    async def _record(self, job: NewJob) -> Created:
        created = await self._ledger.create(job)
        if created.job.row.request_hash != job.row.request_hash:
            detail = f"This key belongs to {created.job.row.job_id}, which was made from another request."
            raise Refusal(409, "key_conflict", detail)
        return created

    async def _adopt(self, caller: ApiKey, account: Account, row: JobRow, provider_job_id: str) -> Created:
        # Tenants may share an account, so an id alone must not open another tenant's result.
        if not caller.operator and caller.tenant != account.adapter.account.adopt_into:
            raise Refusal(403, "adoption_not_allowed", "Only an operator or the adopt_into tenant adopts by id.")
        if owner := await self._owner(caller, row.provider, provider_job_id):
            return owner
        seen = await self._providers.read(row.provider, provider_job_id)
        row.model = seen.model or row.model
        try:
            return await self._record(NewJob(row, adopted=seen))
        except BadData:
            if owner := await self._owner(caller, row.provider, provider_job_id):
                return owner
            raise

    async def _owner(self, caller: ApiKey, provider: str, provider_job_id: str) -> Created | None:
        database = self._ledger.database
        job_ids = list((await jobs_by_provider_id(database, [(provider, provider_job_id)])).values())
        if not job_ids:
            return None
        job = (await reads.load_jobs(database, job_ids))[job_ids[0]]
        if not may_see(caller, job.row.tenant):
            raise Refusal(409, "provider_job_taken", "This provider job belongs to another tenant's job.")
        return Created(job, is_new=False)

    async def retry(self, job: JobRecord) -> Created:
        """Its key comes from the job that it repeats, so asking twice pays once."""
        old = job.row
        if old.state not in ("failed", "canceled"):
            raise Refusal(
                409,
                "not_retryable",
                f"Only a failed or canceled job can be retried; this one is {old.state}.",
            )
        self._providers.account(old.provider, old.tenant)
        job_input = await reads.job_input(self._ledger.database, old.job_id)
        if job_input is None:
            raise Refusal(409, "not_retryable", "This job was adopted, so its input is not known.")
        row = JobRow(
            job_id=new_id("job"),
            tenant=old.tenant,
            key_kind="retry",
            request_key=f"retry:{old.job_id}",
            request_hash=old.request_hash,
            provider=old.provider,
            model=old.model,
            created_at=datetime.now(UTC),
            source_id=old.source_id,
            source_version=old.source_version,
            action=old.action,
            metadata=old.metadata,
            deadline_seconds=old.deadline_seconds,
            retry_of=old.job_id,
        )
        return await self._record(NewJob(row, job_input))
