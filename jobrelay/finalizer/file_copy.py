"""Makes one try at copying one file. A failure is returned as a result, so that it cannot stop the other files."""

import itertools
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import aclosing

from jobrelay.adapters.base import Adapter
from jobrelay.adapters.inline import decode_inline
from jobrelay.adapters.outputs import OutputFile, Path
from jobrelay.finalizer import media
from jobrelay.finalizer.download import Download
from jobrelay.finalizer.problems import FileRefused, LinkDead, NoFile
from jobrelay.finalizer.writer import FileWriter, Stored
from jobrelay.ledger.claims import Claim
from jobrelay.net.http import CallFailed, HostRefused
from jobrelay.schemas.errors import Unavailable
from jobrelay.schemas.file_names import type_by_name
from jobrelay.schemas.names import job_prefix, new_id
from jobrelay.schemas.paths import json_path
from jobrelay.schemas.records import AssetRow, FileCopy, Trouble
from jobrelay.schemas.text import clean_message
from jobrelay.storage.base import ObjectMissing, one_chunk

DETAIL_CHARS_MAX = 400
LINK_CHARS_MAX = 2000
INLINE_KINDS = ("data_uri", "base64")  # The output itself holds such a file's bytes.


def not_kept(file: OutputFile, trouble: Trouble, detail: str, *, stays: bool = False) -> FileCopy:
    """Describe a file that was not stored. It becomes null in the output, unless it is a link that may be no file."""
    link = clean_message(file.text, LINK_CHARS_MAX) if stays or file.kind == "maybe" else None
    detail = clean_message(detail, DETAIL_CHARS_MAX)
    return FileCopy(json_path(file.path), None, trouble, detail, link, file.is_incidental)


class FileCopier:
    """Copies files under one lease. Its keys hold the lease id, so a worker that lost its lease overwrites nothing."""

    def __init__(self, adapter: Adapter, writer: FileWriter, claim: Claim, held: Mapping[Path, AssetRow]) -> None:
        """`held` names the files that another job has in our store, by their places in the output."""
        self.has_orphans = False  # A put that failed may still have left its object.
        self._adapter = adapter
        self._writer = writer
        self._held = held
        self._claim = claim
        self._row = claim.job.row
        self._key_start = f"{job_prefix(self._row.tenant, claim.job_id)}{claim.lease_id}"
        self._numbers = itertools.count()

    async def copy(self, file: OutputFile) -> FileCopy | None:
        """Returns None for a string that looked like a file and turns out to be text."""
        try:
            asset = await self._copy_held(file) if file.path in self._held else None
            asset = asset or await (self._decode(file) if file.kind in INLINE_KINDS else self._download(file))
        except NoFile as error:
            return not_kept(file, "refused", str(error)) if file.kind == "maybe" else None
        except FileRefused as error:
            return not_kept(file, "refused", str(error))
        except HostRefused as error:
            return self._on_refused_host(file, error)
        except LinkDead as error:
            return not_kept(file, "missing", f"The file is not at its link: {error}.")
        except CallFailed as error:
            return not_kept(file, "failing", f"The file cannot be downloaded: {error}.")
        except Unavailable as error:
            return not_kept(file, "unstored", str(error))
        return FileCopy(json_path(file.path), asset)

    def _on_refused_host(self, file: OutputFile, error: HostRefused) -> FileCopy:
        """The file waits for a review only if the account lists its `asset_hosts`. Otherwise it is refused for good."""
        row = self._row
        detail = f"The file cannot be copied: {error}. To allow it, add it to providers.{row.provider}.asset_hosts."
        is_dismissed = row.latch is not None and row.latch.keep_foreign_links
        waits = self._adapter.account.asset_hosts is not None and file.kind != "maybe" and not is_dismissed
        return not_kept(file, "blocked" if waits else "refused", detail, stays=is_dismissed)

    async def _copy_held(self, file: OutputFile) -> AssetRow | None:
        """Each job gets an object of its own, so that either can be erased alone. None if ours is lost or damaged."""
        held = self._held[file.path]
        try:
            async with aclosing(self._writer.store.read(held.key)) as chunks:
                stored = await self._put(chunks, lambda _: held.content_type)
        except ObjectMissing:
            return None
        if stored.sha256 != held.sha256:
            self.has_orphans = True
            return None
        return self._asset(stored, file.name or held.name)

    async def _decode(self, file: OutputFile) -> AssetRow:
        content, declared = decode_inline(file.text)
        if not content:
            raise NoFile("It is not base64.")
        stored = await self._put(one_chunk(content), lambda head: media.sniff(head, media.label(declared)))
        return self._asset(stored, file.name)

    async def _download(self, file: OutputFile) -> AssetRow:
        adapter = self._adapter
        client, key = (adapter.api_downloads, adapter.key_headers) if file.kind == "api" else (adapter.downloads, None)
        download = Download(client, file.text, self._writer.bytes_max, key)
        url = download.target

        def type_of(head: bytes) -> str:
            found = media.sniff(head, download.declared_type)
            if found == "text/html" and file.kind == "maybe":
                raise NoFile("It is a web page.")
            if found == "text/html" and (media.claims_media(download.declared_type) or _is_no_page(url.path)):
                raise LinkDead(f"{url.host} sent a web page in place of the file")
            return found

        async with aclosing(download.chunks()) as chunks:
            stored = await self._put(chunks, type_of)
        # An API's path ends in a word such as `content`, which names no file.
        return self._asset(stored, file.name or download.declared_name or (None if file.kind == "api" else url.path))

    async def _put(self, chunks: AsyncIterator[bytes], type_of: Callable[[bytes], str]) -> Stored:
        try:
            # Nothing would sweep an object of a lease that is never committed.
            return await self._writer.write(self._next_key(), chunks, type_of, self._claim.commit)
        except Unavailable:
            self.has_orphans = True
            raise

    async def put_document(self, document: bytes) -> AssetRow:
        """Store an output that is too big for the ledger. It is our own JSON, so it needs no checks."""
        await self._claim.committed()
        stored = await self._writer.write_unchecked(self._next_key(), one_chunk(document), "application/json")
        return self._asset(stored, "output.json")

    def _next_key(self) -> str:
        return f"{self._key_start}-{next(self._numbers)}"

    def _asset(self, stored: Stored, name: str | None) -> AssetRow:
        return stored.as_asset(new_id("ast"), self._row.job_id, self._row.tenant, name)


def _is_no_page(name: str) -> bool:
    return type_by_name(name) not in (None, "text/plain")
