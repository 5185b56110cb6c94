"""Copies the files of a job's latched output into the store, and reports the result for each file.

A download may start while its lease commits, and no transaction is open once a file is being stored. A worker
whose lease has passed to another does no harm: its object keys hold its own lease id, and the ledger refuses its
report.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

from jobrelay.adapters.base import Adapter
from jobrelay.adapters.outputs import OutputFile, Path
from jobrelay.adapters.types import NoSuchJob, Record
from jobrelay.finalizer.file_copy import INLINE_KINDS, FileCopier
from jobrelay.finalizer.held import held_files
from jobrelay.finalizer.output_copy import FreshLinks, OutputCopy
from jobrelay.finalizer.writer import FileWriter
from jobrelay.ledger import reads
from jobrelay.ledger.claims import Claim
from jobrelay.ledger.ledger import Ledger
from jobrelay.lifecycle.facts import FilesCopied, FilesStored, Report
from jobrelay.schemas.errors import Unavailable
from jobrelay.schemas.names import job_prefix
from jobrelay.schemas.records import AssetRow, Copied, JobRecord, Latch
from jobrelay.schemas.text import JsonText, parse_leniently
from jobrelay.storage.base import ObjectMissing, read_whole

# An output too big for an event is held in memory whole, with any files inside it.
BIG_OUTPUTS_AT_ONCE = 4


class _OutputMissing(Exception):
    """Neither our store nor the provider has the big output that the latch names."""


class Finalizer:
    def __init__(
        self,
        ledger: Ledger,
        adapter: Adapter,
        writer: FileWriter,
        read_status: Callable[[JobRecord], Awaitable[Record]],
    ) -> None:
        self._ledger = ledger
        self._adapter = adapter
        self._writer = writer
        self._read_status = read_status
        self._big_outputs = asyncio.Semaphore(BIG_OUTPUTS_AT_ONCE)

    async def finalize(self, claim: Claim) -> Report:
        job, latch, task = claim.job, claim.job.row.latch, claim.job.task("copy")
        if latch is None or task is None:
            raise RuntimeError(f"{claim.job_id} has a copy task and no latched end")
        if task.tries:
            await claim.committed()
            await self._delete_orphans(claim)
        try:
            held = await self._held_files(job, latch) if job.row.key_kind == "correction" else {}
            copier = FileCopier(self._adapter, self._writer, claim, held)
            links = FreshLinks(partial(self._read_files, job))
            copy = OutputCopy(self._ledger.settings, claim, copier, links, self._ledger.apply)
            report = await self._copy(job, latch, copy)
        except _OutputMissing:
            return FilesCopied(claim.job_id, claim.lease_id, job.row.copied or Copied())
        if task.tries:
            await copy.record()  # The ledger may have refused the last try's report, so record the files separately.
        return report

    async def _held_files(self, job: JobRecord, latch: Latch) -> dict[Path, AssetRow]:
        original_id, depth_max = job.row.retry_of or "", self._ledger.settings.limits.json_depth_max
        original = (await reads.load_jobs(self._ledger.database, [original_id])).get(original_id)
        if original is None or not original.assets:
            return {}
        async with self._output_of(job, latch) as output:
            return await held_files(self._writer.store, self._adapter, original, job.row, output, depth_max)

    async def _copy(self, job: JobRecord, latch: Latch, copy: OutputCopy) -> FilesCopied:
        async with self._output_of(job, latch) as output:
            files = copy.files_to_copy(self._adapter, output)
            # Release a big output during its downloads, so that a slow host does not hold up other jobs' big outputs.
            later = [file for file in files if file.kind not in INLINE_KINDS] if latch.payload_key else []
            await copy.copy([file for file in files if file.kind in INLINE_KINDS] if later else files)
            if not later:
                return await copy.report(output)
        del output, files
        await copy.record()
        await copy.copy(later)
        async with self._output_of(job, latch) as output:
            return await copy.report(output)

    @asynccontextmanager
    async def _output_of(self, job: JobRecord, latch: Latch) -> AsyncIterator[Any]:
        if latch.payload_key is None:
            yield self._parsed(latch.output)
            return
        async with self._big_outputs:
            yield self._parsed(await self._big_output(job, latch.payload_key))

    async def _big_output(self, job: JobRecord, payload_key: str) -> JsonText | None:
        with suppress(ObjectMissing):
            return self._adapter.parse(await read_whole(self._writer.store, payload_key)).observation.output
        with suppress(NoSuchJob):
            return (await self._read_status(job)).observation.output if self._adapter.traits.can_read else None
        return None

    def _parsed(self, output: JsonText | None) -> Any:
        if output is None:
            raise _OutputMissing
        return parse_leniently(output, self._ledger.settings.limits.json_depth_max)

    async def _read_files(self, job: JobRecord) -> list[OutputFile] | None:
        if not self._adapter.traits.can_read:
            return []
        seen = (await self._read_status(job)).observation
        if seen.output_removed:
            return None
        return self._adapter.files(job.row.model, self._parsed(seen.output)) if seen.output else []

    async def _delete_orphans(self, claim: Claim) -> None:
        """Delete the objects that earlier tries stored and never recorded.

        It lists them first, and then checks that it still holds the lease, so none of them can belong to a later lease.
        """
        row, store = claim.job.row, self._writer.store
        named = {asset.key for asset in row.copied.assets} if row.copied else set()
        with suppress(Unavailable):  # The sweep after the job's end deletes what this leaves.
            if orphans := [key async for key in store.keys(job_prefix(row.tenant, row.job_id)) if key not in named]:
                task = (await self._ledger.apply(FilesStored(row.job_id, claim.lease_id, ()))).task("copy")
                if task and task.lease_id == claim.lease_id:
                    await store.delete(orphans)
