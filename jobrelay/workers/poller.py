"""Reads a job's status, and publishes it as the receiver publishes a webhook."""

from collections.abc import Awaitable, Callable

from jobrelay.adapters.base import Record
from jobrelay.ledger.claims import Claim
from jobrelay.schemas.errors import Unavailable
from jobrelay.schemas.facts import Polled, Report
from jobrelay.schemas.records import JobRow
from jobrelay.workers.account import Account


class Poller:
    def __init__(self, account: Account, publish: Callable[[JobRow, Record], Awaitable[None]]) -> None:
        self._account = account
        self._publish = publish

    async def poll(self, claim: Claim) -> Report:
        row, account = claim.job.row, self._account
        if row.provider_job_id is None:
            raise RuntimeError(f"{row.job_id} has a poll task and no provider job")
        record = await account.heed(account.reads, account.adapter.read(row.provider_job_id), is_probe=claim.is_probe)
        try:
            await self._publish(row, record)
        except Unavailable as error:
            return Polled(row.job_id, claim.lease_id, record.observation, str(error))
        return Polled(row.job_id, claim.lease_id, record.observation)
