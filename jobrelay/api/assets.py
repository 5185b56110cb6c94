"""Routes for files."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.requests import ClientDisconnect

from jobrelay.api.http import Text, answer, body_of, caller_of, services_of
from jobrelay.api.openapi import described, header
from jobrelay.api.sending import send_asset
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.render import render_asset
from jobrelay.schemas.requests import LinkRequest
from jobrelay.schemas.views import Asset, Link, Receipt

router = APIRouter(prefix="/v1", tags=["files"])

SILENCE_SECONDS = 60
_BYTES = described(None, statuses=(200, 206, 304, 416), headers=(header("Range", "One range."),))
_BYTES_WITHOUT_KEY: dict[str, Any] = _BYTES | {"openapi_extra": _BYTES["openapi_extra"] | {"security": []}}
_KEY = header("Idempotency-Key", "The same key and bytes return the same asset.")


@router.head("/assets/{asset_id}", include_in_schema=False)
@router.get("/assets/{asset_id}", **_BYTES)
async def get_asset(request: Request, asset_id: str) -> Response:
    """The file's bytes. The ETag is its SHA-256."""
    services, caller = await caller_of(request)
    return await send_asset(services, request, await services.assets.get(caller, asset_id))


@router.post("/assets/{asset_id}/link", **described(Link, body=LinkRequest))
async def create_link(request: Request, asset_id: str) -> Response:
    """A link that needs no key, and expires."""
    services, caller = await caller_of(request)
    asset = await services.assets.get(caller, asset_id)
    return answer(services.assets.link(asset, (await body_of(request, LinkRequest)).expires_in_seconds))


@router.delete("/assets/{asset_id}/link", **described(Asset))
async def revoke_links(request: Request, asset_id: str) -> Response:
    """Revoke every link to this file made so far, those that providers hold included."""
    services, caller = await caller_of(request)
    asset = await services.assets.get(caller, asset_id)
    await services.assets.revoke_links(asset)
    return answer(render_asset(asset, services.settings.api_url))


@router.head("/links/{token}/{name}", include_in_schema=False)
@router.get("/links/{token}/{name}", **_BYTES_WITHOUT_KEY)
async def open_link(request: Request, token: str, name: str) -> Response:
    """The bytes behind a signed link. `name` is not checked: it is there for programs that go by a file's name."""
    services = services_of(request)
    return await send_asset(services, request, await services.assets.get_by_link(token))


@router.post("/files", **described(Asset, body=bytes, statuses=(201, 200), headers=(_KEY,)))
async def upload_file(request: Request, name: Text = None) -> Response:
    """Store the request's body as a file, for `{"$asset": ...}` in a job's input. `name` is the file's own."""
    services, caller = await caller_of(request)
    headers = request.headers
    declared = headers.get("content-type", "")
    if declared.lower().startswith("multipart/"):
        raise Refusal(415, "multipart_not_taken", "Send the file's bytes as the body, as `curl --data-binary` does.")
    if declared == "application/x-www-form-urlencoded":
        declared = ""  # What curl says of any body.
    length = int(headers.get("content-length", 0))
    asset, is_new = await services.uploads.upload(
        caller, body_chunks(request), headers.get("idempotency-key"), declared, length, name
    )
    return answer(render_asset(asset, services.settings.api_url), 201 if is_new else 200)


@router.delete("/assets/{asset_id}", **described(Receipt))
async def erase_upload(request: Request, asset_id: str) -> Response:
    """Erase an uploaded file."""
    services, caller = await caller_of(request)
    return answer(await services.erasure.erase_upload(await services.assets.get(caller, asset_id)))


async def body_chunks(request: Request) -> AsyncIterator[bytes]:
    chunks = request.stream()
    try:
        while True:
            async with asyncio.timeout(SILENCE_SECONDS):
                chunk = await anext(chunks, None)
            if chunk is None:
                return
            yield chunk
    except (ClientDisconnect, TimeoutError):
        raise Refusal(400, "body_cut_short", "The body stopped before it was whole.") from None
