"""Making jobs: new, adopted or retried. Each is committed before any provider is paid."""

from datetime import UTC, datetime
from urllib.parse import urlsplit

from msgspec.structs import replace

from jobrelay.ledger import files, reads
from jobrelay.ledger.creation import Created, NewJob
from jobrelay.ledger.database import BadData
from jobrelay.ledger.events import jobs_by_provider_id
from jobrelay.ledger.ledger import Ledger
from jobrelay.ledger.reads import JobFilter
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.identity import DEFAULT_ACTION, UNKNOWN_MODEL, request_hash, request_key
from jobrelay.schemas.inputs import referenced_assets
from jobrelay.schemas.names import new_id
from jobrelay.schemas.observation import Observation
from jobrelay.schemas.records import JobRecord, JobRow, KeyKind
from jobrelay.schemas.requests import JobRequest, complete_request
from jobrelay.schemas.settings import is_loopback
from jobrelay.schemas.text import JsonText
from jobrelay.schemas.views import ApiKey
from jobrelay.service.access import may_see
from jobrelay.service.providers import Providers
from jobrelay.workers.account import Account
from jobrelay.workers.notifier import check_callback_url


class Submission:
    def __init__(self, ledger: Ledger, providers: Providers) -> None:
        self._ledger = ledger
        self._providers = providers

    async def create(self, caller: ApiKey, request: JobRequest, key_header: str | None) -> Created:
        account = self._providers.account(request.provider, caller.tenant)
        job_input, metadata = complete_request(request)
        if request.callback_url:
            check_callback_url(request.callback_url, self._ledger.settings.callbacks)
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
            callback_url=request.callback_url,
        )
        if request.provider_job_id:
            return await self._adopt(caller, account, row, request.provider_job_id)
        account.adapter.check_model(row.model)
        await self._check_assets(account, row, job_input or "")
        return await self._record(NewJob(row, job_input))

    async def _check_assets(self, account: Account, row: JobRow, job_input: JsonText) -> None:
        """Refuse now, before paying, a job whose provider could not fetch its files."""
        asset_ids, database = referenced_assets(job_input), self._ledger.database
        if not asset_ids:
            return
        # A repeat must find its job even if the files are gone by now.
        if await reads.list_job_ids(database, JobFilter(tenant=row.tenant, request_key=row.request_key), None, 1):
            return
        public_url = self._ledger.settings.public_url
        if public_url is None or (_is_local(public_url) and not _is_local(account.adapter.base_url)):
            detail = (
                "The provider could not fetch this job's files: public_url is not set to an address that it reaches."
            )
            raise Refusal(400, "asset_unreachable", detail)
        await files.require_assets(database, row.tenant, asset_ids)

    async def _record(self, job: NewJob) -> Created:
        created = await self._ledger.create(job)
        if created.job.row.erased_at:
            raise erased(created.job.row.job_id)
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
        if job.row.erased_at:
            raise erased(job.row.job_id)
        return Created(job, is_new=False)

    async def retry(self, job: JobRecord) -> Created:
        """Its key comes from the job that it repeats, so asking twice pays once."""
        old = job.row
        if old.erased_at:
            raise erased(old.job_id)
        if old.state not in ("failed", "canceled"):
            raise Refusal(
                409,
                "not_retryable",
                f"Only a failed or canceled job can be retried; this one is {old.state}.",
            )
        account = self._providers.account(old.provider, old.tenant)
        job_input = await reads.job_input(self._ledger.database, old.job_id)
        if job_input is None:
            raise Refusal(
                409, "not_retryable", "This job's input is not known: it was adopted, or recovered without it."
            )
        row = _successor(old, "retry")
        await self._check_assets(account, row, job_input)
        return await self._record(NewJob(row, job_input))

    async def correct(self, job: JobRecord, result: Observation) -> Created:
        """A linked job that takes the provider's result for this one, and pays nothing."""
        row = replace(_successor(job.row, "correction"), deadline_seconds=None)
        return await self._record(NewJob(row, adopted=result, source="review"))


def erased(job_id: str) -> Refusal:
    return Refusal(410, "job_erased", f"{job_id} was erased. Its key stays used, so that no retry pays again.")


def _is_local(url: str) -> bool:
    return is_loopback(urlsplit(url).hostname or "")


def _successor(old: JobRow, kind: KeyKind) -> JobRow:
    kept = ("tenant", "request_hash", "provider", "model", "source_id", "source_version", "action", "metadata")
    return JobRow(
        job_id=new_id("job"),
        key_kind=kind,
        request_key=f"{kind}:{old.job_id}",
        created_at=datetime.now(UTC),
        retry_of=old.job_id,
        deadline_seconds=old.deadline_seconds,
        callback_url=old.callback_url,
        **{name: getattr(old, name) for name in kept},
    )
