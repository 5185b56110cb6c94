"""Refuses at once a new job that could never be sent."""

from jobrelay.ledger import files, reads
from jobrelay.ledger.ledger import Ledger
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.inputs import check_after_marks, referenced_assets
from jobrelay.schemas.records import JobRow
from jobrelay.schemas.text import JsonText
from jobrelay.service.providers import Providers
from jobrelay.workers.orders import check_files_reach


async def check_sendable(ledger: Ledger, providers: Providers, row: JobRow, job_input: JsonText) -> None:
    adapter = providers.account(row.provider, row.tenant).adapter
    adapter.check_model(row.model)
    check_after_marks(job_input, has_after=row.after is not None)
    if row.after:
        earlier = (await reads.load_jobs(ledger.database, [row.after])).get(row.after)
        if earlier is None or earlier.row.tenant != row.tenant or earlier.row.shadow_of:
            raise Refusal(400, "earlier_job_not_found", f"`after` names {row.after}, and the tenant has no such job.")
    if asset_ids := referenced_assets(job_input):
        check_files_reach(ledger.settings, adapter, row.model)
        await files.require_assets(ledger.database, row.tenant, asset_ids)
    elif row.after is None and row.targets is None:
        adapter.check_input(row.model, job_input)
