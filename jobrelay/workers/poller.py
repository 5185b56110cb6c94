"""Reads a job's status, and publishes it as the receiver publishes a webhook."""

from collections.abc import Awaitable, Callable
from datetime import UTC, datetime

from jobrelay.adapters.types import NoSuchJob, Record
from jobrelay.ledger.claims import Claim
from jobrelay.schemas.errors import Unavailable
from jobrelay.schemas.facts import Polled, Report
from jobrelay.schemas.observation import FORGOTTEN, Observation
from jobrelay.schemas.records import JobRecord, JobRow
from jobrelay.schemas.states import EndState
from jobrelay.workers.account import Account

# A provider may answer 404 for a job that it has only just accepted.
UNKNOWN_AT_FIRST_SECONDS = 30


class Poller:
    def __init__(self, account: Account, publish: Callable[[JobRow, Record], Awaitable[None]]) -> None:
        self._account = account
        self._publish = publish

    async def poll(self, claim: Claim) -> Report:
        row, account = claim.job.row, self._account
        if row.provider_job_id is None:
            raise RuntimeError(f"{row.job_id} has a poll task and no provider job")
        try:
            reading = account.adapter.read(account.about(claim.job, row.provider_job_id))
            record = await account.heed(account.reads, reading, is_probe=claim.is_probe)
        except NoSuchJob as answer:
            if not account.adapter.traits.forgets_jobs or (state := self._end_of_forgotten(claim.job, answer)) is None:
                raise
            error = f"The provider no longer knows the job, so its result has expired. {answer}"
            # Through Kafka like any read, so that a webhook which waits there is applied first.
            record = Record(Observation(row.provider_job_id, FORGOTTEN, state, error=error), b"null")
        try:
            await self._publish(row, record)
        except Unavailable as error:
            return Polled(row.job_id, claim.lease_id, record.observation, str(error))
        return Polled(row.job_id, claim.lease_id, record.observation)

    def _end_of_forgotten(self, job: JobRecord, answer: NoSuchJob) -> EndState | None:
        """It takes a 404 at two polls in a row, since a gateway's passing 404 must not end a paid job."""
        row, grace_seconds = job.row, self._account.adapter.policy.timing.proof_grace_seconds
        if any((op.kind, op.attempt, op.state) == ("cancel", row.attempt, "accepted") for op in job.operations):
            return "canceled"
        is_new = (datetime.now(UTC) - job.sent_at).total_seconds() < min(UNKNOWN_AT_FIRST_SECONDS, grace_seconds)
        last_error = poll.last_error if (poll := job.task("poll")) else None
        is_repeated = (last_error or "").startswith(str(answer).partition(":")[0])
        return "failed" if is_repeated and not is_new else None
