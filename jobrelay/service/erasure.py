"""Erases jobs and uploads on request. A repeat is safe, and the stored objects are deleted after the commit."""

from datetime import UTC, datetime

from msgspec.structs import replace

from jobrelay.kafka.topics import copies_expire_at
from jobrelay.ledger import erasure, files
from jobrelay.ledger.ledger import Ledger
from jobrelay.ledger.signals import GARBAGE
from jobrelay.schemas.actions import Action, digest
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.records import AssetRow, JobRecord
from jobrelay.schemas.requests import ErasureRequest
from jobrelay.schemas.views import ApiKey, Receipt
from jobrelay.service.access import require_tenant
from jobrelay.service.actions import by_caller, unless_routine
from jobrelay.streams.revocations import send_revocations


class Erasure:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    async def erase_job(self, caller: ApiKey, job: JobRecord) -> Receipt:
        action = unless_routine(caller, "job.erase", job.row.tenant, job.row.job_id)
        return self._receipt(*await erasure.erase_jobs(self._ledger, [job.row.job_id], action))

    async def erase_upload(self, caller: ApiKey, asset: AssetRow) -> Receipt:
        if asset.job_id:
            raise Refusal(409, "asset_of_job", f"This file is an output of {asset.job_id}. Erase the job.")
        action = unless_routine(caller, "upload.erase", asset.tenant, asset.asset_id)
        return self._receipt(0, await self._erase_uploads(action, asset_id=asset.asset_id))

    async def erase_many(self, caller: ApiKey, request: ErasureRequest) -> Receipt:
        tenant, user = request.tenant or caller.tenant, request.user or None
        require_tenant(caller, tenant)
        job_ids = await erasure.jobs_of(self._ledger, tenant, request.source_id or None, user)
        name, scope = request.source_id or user, "source" if request.source_id else "user" if user else "tenant"
        action = by_caller(caller, "job.erase", tenant, digest(name) if name else None, scope=scope)
        jobs, outputs = await erasure.erase_jobs(self._ledger, job_ids, action)
        of_uploads = replace(action, action="upload.erase")
        uploads = 0 if request.source_id else await self._erase_uploads(of_uploads, tenant=tenant, user=user)
        return self._receipt(jobs, outputs + uploads, has_more=erasure.JOBS_AT_ONCE in (len(job_ids), uploads))

    async def _erase_uploads(
        self, action: Action | None, asset_id: str | None = None, tenant: str | None = None, user: str | None = None
    ) -> int:
        database = self._ledger.database
        count = await files.erase_uploads(
            database, erasure.JOBS_AT_ONCE, action, asset_id=asset_id, tenant=tenant, user=user
        )
        self._ledger.signals.emit(GARBAGE)
        await send_revocations(database, self._ledger.settings.kafka)
        return count

    def _receipt(self, jobs: int, stored_files: int, *, has_more: bool = False) -> Receipt:
        expire_at = copies_expire_at(self._ledger.settings.kafka, datetime.now(UTC))
        return Receipt(jobs_erased=jobs, files_erased=stored_files, has_more=has_more, kafka_copies_expire_at=expire_at)
