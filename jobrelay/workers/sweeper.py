"""Deletes stored objects. It goes by what the ledger names, and never by an object's age."""

import asyncio
from collections.abc import Collection

from jobrelay.ledger import files, live
from jobrelay.ledger.claims import Claim
from jobrelay.ledger.ledger import Ledger
from jobrelay.ledger.retention import Retention
from jobrelay.ledger.signals import GARBAGE
from jobrelay.lifecycle.facts import Report, Swept
from jobrelay.runtime.loops import IDLE_SECONDS, Alarm, repeat
from jobrelay.schemas.names import inbox_prefix, job_prefix
from jobrelay.storage.base import Store
from jobrelay.workers.forwarder import give_up_on_old

FOLDERS_AT_ONCE = 32


async def clear_folder(store: Store, prefix: str, keep: Collection[str] = ()) -> None:
    await store.discard_unfinished(prefix)
    await store.clear(prefix, keep)


async def sweep(store: Store, claim: Claim) -> Report:
    """Delete a job's objects that are not its assets. The job has ended, so no later commit can name another."""
    job, row = claim.job, claim.job.row
    await clear_folder(store, job_prefix(row.tenant, row.job_id), {asset.key for asset in job.assets})
    if row.erased_at:
        bound = (operation.resource_id for operation in job.operations if operation.resource_id)
        leads = (lead.observation.provider_job_id for operation in job.operations for lead in operation.leads)
        for subject in {row.job_id, *bound, *leads}:
            await clear_folder(store, inbox_prefix(row.provider, subject))
    return Swept(row.job_id, claim.lease_id)


class Housekeeper:
    """Does the sweeper's work that is no job's task: it applies retention, and deletes dead or erased uploads."""

    def __init__(self, ledger: Ledger, store: Store) -> None:
        self._ledger = ledger
        self._store = store
        self._retention = Retention(ledger)

    async def run(self, stop: asyncio.Event) -> None:
        alarm = Alarm()
        self._ledger.signals.subscribe(GARBAGE, alarm)
        await repeat("The sweeper", self.run_once, alarm, stop)

    async def run_once(self) -> float:
        database = self._ledger.database
        has_more = await self._retention.step()
        await live.drop_ended(database)
        given_up = await give_up_on_old(self._ledger, self._store)
        folders = await files.claim_garbage(database, FOLDERS_AT_ONCE)
        for prefix, sweeps in folders:
            await clear_folder(self._store, prefix)
            await files.garbage_swept(database, prefix, sweeps)
        return 0 if has_more or given_up or folders else IDLE_SECONDS
