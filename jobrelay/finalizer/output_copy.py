"""Copies the files of one output side by side, and writes the output again with our links.

A file that an earlier lease recorded is not fetched again. One that fails is tried again while others are still
under way, and after that it is left to the next lease.
"""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from jobrelay.adapters.base import Adapter
from jobrelay.adapters.outputs import OutputFile, Path, replace_at
from jobrelay.finalizer.file_copy import LINK_CHARS_MAX, FileCopier, not_kept
from jobrelay.ledger.claims import Claim
from jobrelay.lifecycle.facts import FilesCopied, FilesStored
from jobrelay.lifecycle.routing import mapped_output
from jobrelay.lifecycle.rules.copying import LISTED_MAX
from jobrelay.net.http import CallFailed
from jobrelay.runtime.loops import pause
from jobrelay.schemas.backoff import backoff_seconds
from jobrelay.schemas.errors import Unavailable
from jobrelay.schemas.events import INLINE_BYTES_MAX
from jobrelay.schemas.paths import json_path
from jobrelay.schemas.records import Copied, FileCopy
from jobrelay.schemas.render import absolute_links, asset_path
from jobrelay.schemas.text import clean_message
from jobrelay.settings import Settings

FRESH_SECONDS = 10
FILES_AT_ONCE = 16
# Files that finish within this time are recorded together, so a quick job needs no commit but its last.
RECORD_SECONDS = 0.5


class FreshLinks:
    """Asks the provider about dead links, with one status read for all of a job's files.

    `read_files` gives None once the provider has removed them.
    """

    def __init__(self, read_files: Callable[[], Awaitable[list[OutputFile] | None]]) -> None:
        self._read_files = read_files
        self._links: dict[Path, str] | None = {}
        self._stale_at = 0.0
        self._reading = asyncio.Lock()

    async def of(self, file: OutputFile) -> str | None:
        """Return the file's latest link. If the status read fails, even with a 404, return the old link."""
        async with self._reading:
            if time.monotonic() >= self._stale_at:
                with suppress(CallFailed, Unavailable, TimeoutError):
                    async with asyncio.timeout(FRESH_SECONDS):
                        files = await self._read_files()
                    links = {it.path: it.text for it in files or () if it.kind in ("url", "api", "maybe")}
                    self._links = None if files is None else links
                self._stale_at = time.monotonic() + FRESH_SECONDS
        return None if self._links is None else self._links.get(file.path, file.text)


class OutputCopy:
    def __init__(
        self,
        settings: Settings,
        claim: Claim,
        copier: FileCopier,
        fresh_links: FreshLinks,
        record: Callable[[FilesStored], Awaitable[object]],
    ) -> None:
        self._settings = settings
        self._claim = claim
        self._copier = copier
        self._fresh_links = fresh_links
        self._record = record
        # The results are in the output's order. None means that it is no file, or is not yet tried.
        self._results: dict[Path, FileCopy | None] = {}
        self._past_limit: list[Path] = []
        self._links_left: tuple[str, ...] = ()
        self._unrecorded: list[FileCopy] = []

    def files_to_copy(self, adapter: Adapter, output: Any) -> list[OutputFile]:
        row, files_max = self._claim.job.row, self._settings.limits.job_files_max
        found = adapter.files(row.model, output)
        files = [file for file in found if file.kind != "left"]
        past_limit, files = files[files_max:], files[:files_max]
        left = [file for file in found if file.kind == "left"] + [file for file in past_limit if file.kind == "maybe"]
        self._links_left = tuple(clean_message(file.text, LINK_CHARS_MAX) for file in left[:LISTED_MAX])
        settled = {file.path: file for file in row.copied.files if file.is_settled} if row.copied else {}
        self._results = {file.path: settled.get(json_path(file.path)) if settled else None for file in files}
        if lost := [file for file in past_limit if file.kind != "maybe"]:
            detail = f"This file and {len(lost) - 1} after it are past limits.job_files_max ({files_max})."
            self._results[lost[0].path] = not_kept(lost[0], "refused", detail)
            self._past_limit = [file.path for file in lost]
        return [file for file in files if self._results[file.path] is None]

    async def copy(self, files: list[OutputFile]) -> None:
        if len(files) <= 1:
            for file in files:
                await self._try(file)
            return
        places, all_tried, untried = asyncio.Semaphore(FILES_AT_ONCE), asyncio.Event(), {file.path for file in files}

        async def keep_trying(file: OutputFile) -> None:
            for tries in itertools.count():
                async with places:
                    if all_tried.is_set():
                        return
                    result = await self._try(file)
                untried.discard(file.path)
                if not untried:
                    all_tried.set()
                if result is None or result.is_settled:
                    return
                await pause(all_tried, backoff_seconds(tries, 1, 30, seed=self._claim.lease_id))

        async def keep_recording() -> None:
            await pause(all_tried, RECORD_SECONDS)
            while not all_tried.is_set():
                await self.record()
                await pause(all_tried, RECORD_SECONDS)

        async with asyncio.TaskGroup() as group:
            for work in (keep_recording(), *map(keep_trying, files)):
                group.create_task(work)

    async def _try(self, file: OutputFile) -> FileCopy | None:
        result = await self._copier.copy(file)
        if result and result.trouble == "missing":
            link = await self._fresh_links.of(file)
            if link is None:
                result = replace(result, trouble="gone", detail=f"The provider has removed the output. {result.detail}")
            elif link != file.text:
                result = await self._copier.copy(replace(file, text=link))
        self._results[file.path] = result
        if result and result.asset:
            self._unrecorded.append(result)
        return result

    async def record(self) -> None:
        """Record the newly stored files in the ledger, so that they are not copied again if this worker dies."""
        if files := tuple(self._unrecorded):
            with suppress(Unavailable):
                await self._record(FilesStored(self._claim.job_id, self._claim.lease_id, files))
                del self._unrecorded[: len(files)]

    async def report(self, output: Any) -> FilesCopied:
        """Report each file's result, and the output as it would be if the job ended now."""
        files: list[FileCopy] = []
        for path, file in self._results.items():
            if file is None:
                continue
            if file.link is None:
                output = replace_at(output, path, file.asset and asset_path(file.asset.asset_id))
            files.append(file)
        for path in self._past_limit:
            output = replace_at(output, path, None)
        # The mapping is applied after the copy, so that a wrong mapping loses no file.
        mapped = mapped_output(self._claim.job.row.targets, output)
        encoded = msgspec.json.encode(output if mapped is msgspec.UNSET else mapped)
        if len(encoded) <= INLINE_BYTES_MAX:
            copied = Copied(tuple(files), self._links_left, output=encoded.decode())
        else:
            await self.record()
            # The stored document is served unchanged, so its links must be absolute already.
            asset_ids = {file.asset.asset_id for file in files if file.asset}
            whole = absolute_links(encoded.decode(), asset_ids, self._settings.api_url)
            copied = Copied(tuple(files), self._links_left, document=await self._copier.put_document(whole.encode()))
        return FilesCopied(
            self._claim.job_id, self._claim.lease_id, copied, self._copier.has_orphans, mapped is msgspec.UNSET
        )
