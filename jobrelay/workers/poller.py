"""Reads a job's status, and publishes it as the receiver publishes a webhook."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from msgspec.structs import replace

from jobrelay.adapters.types import Live, NoSuchJob, Record
from jobrelay.ledger.claims import Claim
from jobrelay.lifecycle.facts import Polled, Report
from jobrelay.lifecycle.rules.billing import open_bill
from jobrelay.net.http import CallFailed
from jobrelay.schemas.errors import Unavailable
from jobrelay.schemas.observation import FORGOTTEN, Observation
from jobrelay.schemas.records import JobRecord, JobRow
from jobrelay.schemas.states import EndState, is_end
from jobrelay.schemas.text import clean_message
from jobrelay.workers.account import Account

# A stream may fall silent, so the status is read again after this long.
STREAM_SECONDS = 5
STREAMS_MAX = 256
STREAMS_PAUSE_SECONDS = 60


class Poller:
    def __init__(self, account: Account, publish: Callable[[JobRow, Record], Awaitable[None]]) -> None:
        self._account = account
        self._publish = publish
        self._streams = 0
        self._no_streams_until = 0.0

    async def poll(self, claim: Claim) -> Report:
        row, account = claim.job.row, self._account
        if row.finished_at:
            return await self._read_bill(claim)
        if row.provider_job_id is None:
            raise RuntimeError(f"{row.job_id} has a poll task and no provider job")
        try:
            about = account.about(claim.job, row.provider_job_id)
            reading = account.adapter.read(about)
            record = await account.call(account.reads, reading, claim.probe)
        except NoSuchJob as answer:
            if (state := self._end_of_forgotten(claim.job)) is None:
                return Polled(row.job_id, claim.lease_id, None, clean_message(str(answer)), is_missing=True)
            error = f"The provider no longer knows the job, so its result has expired. {answer}"
            # Through Kafka like any read, so that a webhook which waits there is applied first.
            record = Record(Observation(row.provider_job_id, FORGOTTEN, state, error=error), b"null")
        problem, is_missing = None, record.observation.status == FORGOTTEN
        try:
            await self._publish(row, record)
        except Unavailable as error:
            problem = str(error)
        seen = record.observation
        if row.deadline_at and row.deadline_at <= datetime.now(UTC) and not is_end(seen.state):
            seen = replace(seen, logs=account.adapter.last_logs(record.payload))  # The job is about to fail.
        if problem or is_end(seen.state) or account.adapter.policy.has_webhooks:
            return Polled(row.job_id, claim.lease_id, seen, problem, is_missing)
        shown = account.adapter.parse_live(record.payload) if account.adapter.traits.has_live else Live()
        stream_url = account.adapter.status_stream(about, shown) if _is_worth_a_stream(row) else None
        was_followed = stream_url is not None and await self._follow(stream_url)
        return Polled(row.job_id, claim.lease_id, seen, progress=shown.progress, was_followed=was_followed)

    async def _follow(self, stream_url: str) -> bool:
        """Wait on the provider's stream instead of the clock. Returns whether that worked."""

        async def to_end() -> bool:
            with suppress(TimeoutError):
                async with asyncio.timeout(STREAM_SECONDS):
                    await self._account.adapter.follow_to_end(stream_url)
            return True

        if self._streams >= STREAMS_MAX or time.monotonic() < self._no_streams_until:
            return False
        self._streams += 1
        try:
            return bool(await self._account.if_spare(to_end))
        except (CallFailed, Unavailable):
            self._no_streams_until = time.monotonic() + STREAMS_PAUSE_SECONDS
            return False
        finally:
            self._streams -= 1

    async def _read_bill(self, claim: Claim) -> Report:
        """The job has ended, so what is read can only settle a bill, and is not published."""
        account, seen = self._account, None
        if bill := open_bill(claim.job.row.billing):
            reading = account.adapter.read(account.about(claim.job, bill.provider_job_id, bill.attempt))
            seen = (await account.call(account.reads, reading, claim.probe)).observation
        return Polled(claim.job_id, claim.lease_id, seen)

    def _end_of_forgotten(self, job: JobRecord) -> EndState | None:
        """A 404 may come from a gateway or a lagging replica, so only minutes of them end a paid job."""
        adapter, poll = self._account.adapter, job.task("poll")
        if not adapter.traits.forgets_jobs:
            return None
        if any((op.kind, op.attempt, op.state) == ("cancel", job.row.attempt, "accepted") for op in job.operations):
            return "canceled"
        if poll is None or poll.missing_since is None:
            return None
        missing_seconds = (datetime.now(UTC) - poll.missing_since).total_seconds()
        return "failed" if missing_seconds >= adapter.policy.timing.missing_grace_seconds else None


def _is_worth_a_stream(row: JobRow) -> bool:
    """A stream holds a connection, and would put off the read at a deadline."""
    now = datetime.now(UTC)
    has_time = row.deadline_at is None or now + timedelta(seconds=STREAM_SECONDS) < row.deadline_at
    return row.is_awaited(now) and has_time
