"""Stores input files.

An upload's folder is scheduled for deletion before its first byte, and the commit that records the file cancels that.
So a killed upload leaves nothing behind. If two uploads race with one key, the first commit wins and the other is
deleted.
"""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial

from msgspec.structs import replace

from jobrelay.finalizer import media
from jobrelay.finalizer.problems import FileRefused, FileTooLarge
from jobrelay.finalizer.writer import FileWriter, Meter
from jobrelay.ledger import facade, files
from jobrelay.ledger.facade import LabelledFile
from jobrelay.ledger.ledger import Ledger
from jobrelay.ledger.signals import GARBAGE
from jobrelay.schemas.errors import Refusal, Unavailable
from jobrelay.schemas.identity import check_caller_key
from jobrelay.schemas.names import ASSET_ID_PATTERN, job_prefix, new_id
from jobrelay.schemas.records import AssetRow
from jobrelay.schemas.text import JsonText
from jobrelay.schemas.views import ApiKey
from jobrelay.service.access import TokenCaller, not_for_tokens

# The lease is long, because losing it costs the caller the whole upload, and keeping it only delays a cleanup.
LEASES_PER_UPLOAD = 4


class Uploads:
    def __init__(self, ledger: Ledger, writer: FileWriter) -> None:
        self._ledger = ledger
        self._database = ledger.database
        self._writer = writer
        self._renew_seconds = ledger.settings.timing.lease_seconds

    async def upload(
        self,
        caller: ApiKey,
        chunks: AsyncIterator[bytes],
        key: str | None,
        declared: str | None,
        length: int,
        name: str | None,
        *,
        user: str | None = None,
    ) -> tuple[AssetRow, bool]:
        """Store a file, and return its asset and whether it is new. `length` is the announced size, or 0."""
        try:
            if length > self._writer.bytes_max:
                raise FileTooLarge(self._writer.bytes_max)
            if key is not None and (
                earlier := await files.upload_by_key(self._database, caller.tenant, check_caller_key(key))
            ):
                meter = Meter(self._writer.bytes_max)
                async for chunk in chunks:
                    meter.add(chunk)
                return _same_bytes(earlier, meter.digest.hexdigest(), user), False
            return await self._store(caller, chunks, key, media.label(declared), name, user)
        except FileTooLarge as refusal:
            raise Refusal(413, "file_too_large", str(refusal)) from None
        except FileRefused as refusal:
            raise Refusal(422, "file_refused", str(refusal)) from None

    async def upload_once(
        self,
        token: TokenCaller,
        chunks: AsyncIterator[bytes],
        declared: str | None,
        length: int,
        name: str | None,
        user: str | None,
    ) -> tuple[AssetRow, bool]:
        """The token is the upload's key, so a repeat gets the same asset, and a browser can name no other key."""
        if user not in (None, token.grant.user):
            raise not_for_tokens("upload for this user")
        _check_size(length, token)

        async def bounded() -> AsyncIterator[bytes]:
            size = 0
            async for chunk in chunks:
                _check_size(size := size + len(chunk), token)
                yield chunk

        try:
            return await self.upload(token, bounded(), token.token_id, declared, length, name, user=token.grant.user)
        except Refusal as refusal:
            raise _spent() if refusal.code == "key_conflict" else refusal from None

    async def label(self, asset: AssetRow, name: str, metadata: JsonText) -> None:
        await facade.label_file(self._database, asset.asset_id, name, metadata)

    async def labelled(self, tenant: str, asset_id: str) -> LabelledFile:
        if re.fullmatch(ASSET_ID_PATTERN, asset_id):
            for file in await facade.labelled_files(self._database, tenant, asset_id=asset_id):
                return file
        raise Refusal(404, "asset_not_found", f"There is no file {asset_id[:80]}.")

    async def newest(self, tenant: str, cursor: str | None, limit: int) -> list[LabelledFile]:
        return await facade.labelled_files(self._database, tenant, cursor=cursor, limit=limit)

    async def _store(
        self,
        caller: ApiKey,
        chunks: AsyncIterator[bytes],
        key: str | None,
        declared: str | None,
        name: str | None,
        user: str | None,
    ) -> tuple[AssetRow, bool]:
        asset_id, tenant = new_id("ast"), caller.tenant
        token = caller if isinstance(caller, TokenCaller) else None
        prefix = job_prefix(tenant, asset_id)
        await files.set_garbage_due(self._database, prefix, self._renew_seconds * LEASES_PER_UPLOAD)
        renewing = asyncio.create_task(self._keep_lease(prefix))
        try:
            stored = await self._writer.write(f"{prefix}upload", chunks, partial(_type_of, declared, token))
        finally:
            renewing.cancel()
        asset = replace(stored.as_asset(asset_id, None, tenant, name), user=user)
        if await files.add_upload(self._database, asset, prefix, key, token.token_id if token else None):
            return asset, True
        await files.set_garbage_due(self._database, prefix, 0)
        self._ledger.signals.emit(GARBAGE)
        if key is not None and (earlier := await files.upload_by_key(self._database, tenant, key)):
            return _same_bytes(earlier, asset.sha256, user), False
        if token and await files.token_is_spent(self._database, token.token_id):
            raise _spent()
        raise Unavailable("The upload stalled past its lease")

    async def _keep_lease(self, prefix: str) -> None:
        while True:
            await asyncio.sleep(self._renew_seconds)
            with suppress(Unavailable):
                await files.renew_upload(self._database, prefix, self._renew_seconds * LEASES_PER_UPLOAD)


def _type_of(declared: str | None, token: TokenCaller | None, head: bytes) -> str:
    content_type = media.sniff(head, declared)
    allowed = token.grant.upload.content_types if token and token.grant.upload else None
    if allowed and not any(fnmatchcase(content_type, pattern) for pattern in allowed):
        raise FileRefused(f"The file is {content_type}, and the token takes only {', '.join(allowed)}.")
    return content_type


def _check_size(size: int, token: TokenCaller) -> None:
    if (bounds := token.grant.upload) and size > bounds.bytes_max:
        raise Refusal(413, "file_too_large", f"The file is over the token's bytes_max ({bounds.bytes_max} bytes).")


def _spent() -> Refusal:
    return Refusal(409, "token_spent", "This token has made its one upload. Ask your backend for a new one.")


def _same_bytes(earlier: AssetRow, sha256: str, user: str | None) -> AssetRow:
    if (earlier.sha256, earlier.user) != (sha256, user):
        other = "other bytes" if earlier.user == user else "another user"
        raise Refusal(409, "key_conflict", f"This key belongs to {earlier.asset_id}, which has {other}.")
    return earlier
