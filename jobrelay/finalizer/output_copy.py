"""Copies each file of one output, and writes the output again with our links."""

import asyncio
import mimetypes
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing
from typing import Any

import msgspec

from jobrelay.adapters.base import Adapter
from jobrelay.adapters.outputs import OutputFile, replace_at
from jobrelay.finalizer import media
from jobrelay.finalizer.copying import FileWriter, Stored
from jobrelay.finalizer.download import Download
from jobrelay.finalizer.inline import decode_inline
from jobrelay.finalizer.problems import FileRefused, LinkDead
from jobrelay.ledger.claims import Claim
from jobrelay.runtime.http import CallFailed, HostRefused
from jobrelay.schemas.backoff import backoff_seconds
from jobrelay.schemas.events import INLINE_BYTES_MAX
from jobrelay.schemas.facts import FilesCopied
from jobrelay.schemas.names import job_prefix, new_id
from jobrelay.schemas.records import AssetRow, Latch
from jobrelay.schemas.render import absolute_links, asset_path
from jobrelay.schemas.routing import mapped_output
from jobrelay.schemas.settings import Settings
from jobrelay.schemas.text import JsonText, nests_deeper_than, parse_exactly
from jobrelay.storage.base import one_chunk

FILES_AT_ONCE = 4
FILE_TRIES = 3


class OutputCopy:
    """One lease's work. Its keys hold the lease id, so a worker that has lost its lease overwrites nothing."""

    def __init__(self, settings: Settings, adapter: Adapter, writer: FileWriter, claim: Claim, latch: Latch) -> None:
        self._adapter = adapter
        self._writer = writer
        self._claim = claim
        self._latch = latch
        self._settings = settings
        self._limits = settings.limits
        self._key_start = f"{job_prefix(claim.job.row.tenant, claim.job_id)}{claim.lease_id}"
        self._written = 0

    async def run(self, text: JsonText | None) -> FilesCopied:
        if text is None:
            raise LinkDead("the stored copy of its reply is missing", is_gone=True)
        output = self._parse(text)
        files = [file for file in self._adapter.files(self._claim.job.row.model, output) if self._is_ours_to_copy(file)]
        if len(files) > self._limits.job_files_max:
            raise FileRefused(f"The output has over limits.job_files_max ({self._limits.job_files_max}) files.")
        stored = await self._copy_all(files)
        assets: list[AssetRow] = []
        for file, kept in zip(files, stored, strict=True):
            if kept:
                assets.append(self._asset(kept, len(assets)))
            output = replace_at(output, file.path, asset_path(assets[-1].asset_id) if kept else None)
        # After the copy, so that a wrong mapping costs no file.
        mapped = mapped_output(self._claim.job.row.targets, output)
        encoded = msgspec.json.encode(output if mapped is msgspec.UNSET else mapped)
        inline: JsonText | None = encoded.decode()
        if len(encoded) > INLINE_BYTES_MAX:
            # Its bytes are served as they are, so its links get their origin now.
            whole = absolute_links(encoded.decode(), {asset.asset_id for asset in assets}, self._settings.api_url)
            document = await self._put(one_chunk(whole.encode()), None)
            assets.append(self._asset(document, None))
            inline = None
        has_strays = self._written > len(assets)
        return FilesCopied(
            self._claim.job_id, self._claim.lease_id, inline, tuple(assets), has_strays, mapped is msgspec.UNSET
        )

    def _parse(self, text: JsonText) -> Any:
        """A status read brings outputs that no webhook check has seen, and that subscribers could not decode."""
        if nests_deeper_than(text.encode(), self._limits.json_depth_max):
            raise FileRefused(f"The output nests deeper than limits.json_depth_max ({self._limits.json_depth_max}).")
        try:
            return parse_exactly(text)
        except msgspec.ValidationError:
            raise FileRefused("The output has a whole number of thousands of digits.") from None

    def _is_ours_to_copy(self, file: OutputFile) -> bool:
        """Checks every host before any download starts."""
        try:
            if file.kind == "url":
                self._adapter.downloads.check(file.text)
        except HostRefused:
            if not self._latch.keep_foreign_links:
                raise
            return False
        return True

    async def _copy_all(self, files: list[OutputFile]) -> list[Stored | None]:
        stored: list[Stored | None] = [None] * len(files)

        async def work(queue: Iterator[tuple[int, OutputFile]]) -> None:
            for index, file in queue:
                stored[index] = await self._copy_with_retries(file)

        queue = enumerate(files)
        if len(files) <= 1:
            await work(queue)
            return stored
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(min(FILES_AT_ONCE, len(files))):
                    group.create_task(work(queue))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return stored

    async def _copy_with_retries(self, file: OutputFile) -> Stored | None:
        """None for a lost file of a job that did not complete: its other files are still worth keeping."""
        for tries in range(1, FILE_TRIES + 1):
            try:
                return await self._copy(file)
            except (LinkDead, FileRefused):
                if self._latch.state == "completed":
                    raise
                break
            except CallFailed as error:
                if tries == FILE_TRIES or isinstance(error, HostRefused):
                    raise
                await asyncio.sleep(backoff_seconds(tries, 0.05, 1, seed=self._claim.lease_id))
        return None

    async def _copy(self, file: OutputFile) -> Stored:
        if file.kind in ("data_uri", "base64"):
            content, declared = decode_inline(file)
            return await self._put(one_chunk(content), lambda head: media.sniff(head, declared))
        adapter = self._adapter
        client, key = (adapter.api_downloads, adapter.key_headers) if file.kind == "api" else (adapter.downloads, None)
        download = Download(client, file.text, self._limits.file_bytes_max, key)
        url = download.target

        def type_of(head: bytes) -> str:
            found = media.sniff(head, download.declared_type)
            if found == "text/html" and any(map(media.claims_media, (download.declared_type, _named_type(url.path)))):
                raise LinkDead(f"{url.host} sent a web page in place of a media file", is_gone=True)
            return found

        async with aclosing(download.chunks()) as chunks:
            return await self._put(chunks, type_of)

    async def _put(self, chunks: AsyncIterator[bytes], type_of: Callable[[bytes], str] | None) -> Stored:
        """Without `type_of` it is our own JSON, which needs no checks."""
        key = f"{self._key_start}-{self._written}"
        self._written += 1
        if type_of is None:
            return await self._writer.write_unchecked(key, chunks, "application/json")
        return await self._writer.write(key, chunks, type_of)

    def _asset(self, stored: Stored, position: int | None) -> AssetRow:
        return stored.as_asset(new_id("ast"), self._claim.job_id, self._claim.job.row.tenant, position)


def _named_type(path: str) -> str | None:
    return mimetypes.guess_type(path)[0]
