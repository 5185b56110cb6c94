"""Copies a latched output's files, with no transaction open, and reports what to commit."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime

from jobrelay.adapters.base import Adapter
from jobrelay.adapters.types import NoSuchJob, Record
from jobrelay.finalizer.copying import FileWriter
from jobrelay.finalizer.output_copy import OutputCopy
from jobrelay.finalizer.problems import FileRefused, LinkDead
from jobrelay.ledger.claims import Claim
from jobrelay.runtime.http import CallFailed, HostRefused
from jobrelay.schemas.facts import HostNotAllowed, OutputLost, Report
from jobrelay.schemas.records import JobError, JobRecord, Latch
from jobrelay.schemas.settings import Settings
from jobrelay.schemas.text import JsonText
from jobrelay.storage.base import ObjectMissing, read_whole

# A link that its provider still lists may just not be served yet. These tries span about half a minute.
LISTED_BUT_GONE_TRIES = 6
# An output too big for an event is held in memory whole, with any files inside it.
BIG_OUTPUTS_AT_ONCE = 4


class Finalizer:
    def __init__(
        self,
        settings: Settings,
        adapter: Adapter,
        writer: FileWriter,
        read_status: Callable[[JobRecord], Awaitable[Record]],
    ) -> None:
        self._settings = settings
        self._adapter = adapter
        self._writer = writer
        self._read_status = read_status
        self._big_outputs = asyncio.Semaphore(BIG_OUTPUTS_AT_ONCE)

    async def finalize(self, claim: Claim) -> Report:
        """Raises where the fault may be ours or may pass, so that the copy is tried again."""
        latch = claim.job.row.latch
        if latch and latch.payload_key:
            async with self._big_outputs:
                return await self._finalize(claim)
        return await self._finalize(claim)

    async def _finalize(self, claim: Claim) -> Report:
        row, task = claim.job.row, claim.job.task("copy")
        if row.latch is None or row.provider_job_id is None or task is None:
            raise RuntimeError(f"{row.job_id} has a copy task and no latched end")
        copy = OutputCopy(self._settings, self._adapter, self._writer, claim, row.latch)
        try:
            output = await self._latched_output(row.latch)
            try:
                return await copy.run(output)
            except LinkDead as dead:
                renewed = await self._renewed(claim.job, output)
                if renewed is None:
                    raise LinkDead(str(dead), is_gone=True) from None
                try:
                    return await copy.run(renewed)
                except LinkDead as still_dead:
                    if self._is_lost(still_dead, row.latch, task.tries):
                        raise
                    raise CallFailed(f"{still_dead}, although the provider still lists it") from None
        except LinkDead as dead:
            error = JobError("output_expired", f"The provider no longer has the output: {dead}.")
            return OutputLost(row.job_id, claim.lease_id, error)
        except FileRefused as refusal:
            return OutputLost(row.job_id, claim.lease_id, JobError("output_rejected", str(refusal)))
        except HostRefused as refusal:
            detail = f"An output file cannot be copied: {refusal}. Add it to providers.{row.provider}.asset_hosts."
            return HostNotAllowed(row.job_id, claim.lease_id, detail)

    async def _renewed(self, job: JobRecord, output: JsonText | None) -> JsonText | None:
        if not self._adapter.traits.can_read:
            return output
        try:
            return (await self._read_status(job)).observation.output
        except NoSuchJob:
            return None

    def _is_lost(self, dead: LinkDead, latch: Latch, tries: int) -> bool:
        age_seconds, keeps_seconds = (datetime.now(UTC) - latch.at).total_seconds(), self._adapter.traits.keeps_seconds
        is_too_old_to_appear = tries > 1 and age_seconds > self._settings.timing.proof_grace_seconds
        # An expired signature is answered with 403, like one that is refused for now.
        is_gone = dead.is_gone or (keeps_seconds is not None and age_seconds > keeps_seconds)
        return is_gone and (tries >= LISTED_BUT_GONE_TRIES or is_too_old_to_appear)

    async def _latched_output(self, latch: Latch) -> JsonText | None:
        if latch.payload_key is None:
            return latch.output
        try:
            return self._adapter.parse(await read_whole(self._writer.store, latch.payload_key)).observation.output
        except ObjectMissing:
            return None
