"""Replicate's files API, over our uploads."""

import hashlib
from collections.abc import AsyncGenerator, AsyncIterator
from datetime import timedelta
from typing import Any

import msgspec
from fastapi import APIRouter, Request, Response
from python_multipart.exceptions import FormParserError
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from jobrelay.api.assets import body_chunks
from jobrelay.api.facade.lookups import PAGE_SIZE
from jobrelay.api.facade.protocol import label_header, page, tenant_of
from jobrelay.api.facade.services import FacadeServices
from jobrelay.api.facade.views import ROOT
from jobrelay.api.http import Text, answer
from jobrelay.ledger.facade import LabelledFile
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.identity import check_caller_key
from jobrelay.schemas.render import file_name
from jobrelay.schemas.requests import METADATA_BYTES_MAX
from jobrelay.schemas.text import JsonText, clean_message, json_text
from jobrelay.settings.fields import MIB

router = APIRouter(prefix=f"{ROOT}/files", include_in_schema=False)

NAME_CHARS_MAX = 255
PARTS_MAX = 8
FRAMING_BYTES_MAX = 64 * 1024


@router.post("")
async def create_file(request: Request) -> Response:
    services, caller = await tenant_of(request)
    bytes_max = services.settings.facade.file_bytes_max
    form = await _form(request, bytes_max)
    try:
        content, metadata = form.get("content"), await _metadata(form.get("metadata"))
        if not isinstance(content, UploadFile):
            raise Refusal(422, "invalid_request", "The form has no file in a part named `content`.")
        _check_size(content.size or 0, bytes_max)
        key = await _key_of(content, request.headers.get("idempotency-key"))
        user = label_header(request, "user")
        asset, _ = await services.uploads.upload(
            caller, _chunks(content), key, content.content_type, content.size or 0, content.filename, user=user
        )
    finally:
        await form.close()
    await services.uploads.label(asset, clean_message(content.filename or "", NAME_CHARS_MAX), metadata)
    return answer(_view(services, await services.uploads.labelled(caller.tenant, asset.asset_id)), 201)


@router.get("")
async def list_files(request: Request, cursor: Text = None) -> Response:
    services, caller = await tenant_of(request)
    files = await services.uploads.newest(caller.tenant, cursor, PAGE_SIZE + 1)
    next_cursor = files[PAGE_SIZE - 1].asset.asset_id if len(files) > PAGE_SIZE else None
    return page(request, [_view(services, file) for file in files[:PAGE_SIZE]], next_cursor)


@router.get("/{file_id}")
async def get_file(request: Request, file_id: str) -> Response:
    services, caller = await tenant_of(request)
    return answer(_view(services, await services.uploads.labelled(caller.tenant, file_id)))


@router.delete("/{file_id}")
async def delete_file(request: Request, file_id: str) -> Response:
    services, caller = await tenant_of(request)
    await services.erasure.erase_upload(caller, (await services.uploads.labelled(caller.tenant, file_id)).asset)
    return Response(status_code=204)


def _view(services: FacadeServices, file: LabelledFile) -> dict[str, Any]:
    asset, days = file.asset, services.settings.retention_of(file.asset.tenant).uploads_days
    return {
        "id": asset.asset_id,
        "name": file.name or file_name(asset),
        "content_type": asset.content_type,
        "size": asset.size,
        "etag": asset.sha256,
        "checksums": {"sha256": asset.sha256},
        "metadata": msgspec.Raw(file.metadata),
        "created_at": file.created_at,
        "expires_at": file.created_at + timedelta(days=days) if days and asset.job_id is None else None,
        "urls": {"get": services.predictions.file_url(asset.asset_id)},
    }


def _check_size(size: int, bytes_max: int) -> None:
    if size > bytes_max:
        raise Refusal(413, "file_too_large", f"The file is over facade.file_bytes_max ({bytes_max} bytes).")


async def _form(request: Request, bytes_max: int) -> FormData:
    """Parse the whole form before anything is stored, because invalid `metadata` may come after the file.

    A part over a mebibyte waits in a temporary file.
    """
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise Refusal(415, "multipart_required", "Send multipart/form-data, with the file in a part named `content`.")
    _check_size(int(request.headers.get("content-length", 0)) - FRAMING_BYTES_MAX, bytes_max)

    async def bounded() -> AsyncGenerator[bytes]:
        size = -FRAMING_BYTES_MAX
        async for chunk in body_chunks(request):
            _check_size(size := size + len(chunk), bytes_max)
            yield chunk

    parser = MultiPartParser(
        request.headers, bounded(), max_files=PARTS_MAX, max_fields=PARTS_MAX, max_part_size=METADATA_BYTES_MAX
    )
    try:
        return await parser.parse()
    except (MultiPartException, FormParserError) as error:
        raise Refusal(422, "body_malformed", f"The form cannot be read: {error}") from None


async def _metadata(part: UploadFile | str | None) -> JsonText:
    """Read the metadata, which one SDK sends as a field and another as a file."""
    given = await part.read(METADATA_BYTES_MAX + 1) if isinstance(part, UploadFile) else (part or "{}").encode()
    try:
        if len(given) <= METADATA_BYTES_MAX and isinstance(msgspec.json.decode(given), dict):
            return json_text(msgspec.Raw(given))
    except (ValueError, RecursionError):
        pass
    raise Refusal(422, "invalid_request", f"`metadata` must be a JSON object of at most {METADATA_BYTES_MAX} bytes.")


async def _key_of(content: UploadFile, header: str | None) -> str | None:
    """Derive an upload's key from the header and the bytes.

    A client sends the same key with a create and with each of its files, and a repeat must get the same URLs.
    """
    if header is None:
        return None
    digest = hashlib.sha256(f"{check_caller_key(header)}\n".encode())
    async for chunk in _chunks(content):
        digest.update(chunk)
    return digest.hexdigest()


async def _chunks(content: UploadFile) -> AsyncIterator[bytes]:
    await content.seek(0)
    while chunk := await content.read(MIB):
        yield chunk
