"""Removes what cut-short copies left in the store. It goes by the ledger's names, never by an object's age."""

from jobrelay.ledger.leases import Claim
from jobrelay.schemas.facts import Report, Swept
from jobrelay.schemas.names import job_prefix
from jobrelay.storage.base import Store


async def sweep(store: Store, claim: Claim) -> Report:
    """The job has ended, so no later commit can name another object."""
    row = claim.job.row
    named = {asset.key for asset in claim.job.assets}
    strays = [key async for key in store.keys(job_prefix(row.tenant, row.job_id)) if key not in named]
    if strays:
        await store.delete(strays)
    return Swept(row.job_id, claim.lease_id)
