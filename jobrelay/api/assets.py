"""Routes for files."""

import asyncio
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from datetime import UTC, datetime
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse, StreamingResponse
from starlette.requests import ClientDisconnect

from jobrelay.api.http import QueryLabel, Text, answer, body_of, caller_of, services_of, uploader_of, viewer_of
from jobrelay.api.openapi import header, route_docs
from jobrelay.finalizer.writer import preceded_by
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.records import AssetRow
from jobrelay.schemas.render import file_name, render_asset
from jobrelay.schemas.requests import LinkRequest
from jobrelay.schemas.views import Asset, Link, Receipt
from jobrelay.service.access import TokenCaller
from jobrelay.service.services import Services
from jobrelay.service.viewer import file_for_browser
from jobrelay.storage.base import ObjectMissing

router = APIRouter(prefix="/v1", tags=["files"])

SILENCE_SECONDS = 60
_BYTES = route_docs(None, statuses=(200, 206, 304, 416), headers=(header("Range", "One range."),))
_BYTES_WITHOUT_KEY: dict[str, Any] = _BYTES | {
    "responses": _BYTES["responses"] | {307: {"description": "A large file's place in the store"}},
    "openapi_extra": _BYTES["openapi_extra"] | {"security": []},
}
_KEY = header("Idempotency-Key", "The same key and bytes return the same asset.")


@router.head("/assets/{asset_id}", include_in_schema=False)
@router.get("/assets/{asset_id}", **_BYTES)
async def get_asset(request: Request, asset_id: str) -> Response:
    """The file's bytes. The ETag is its SHA-256."""
    services, viewer = await viewer_of(request)
    return await send_asset(services, request, await services.assets.get(viewer.caller, asset_id))


@router.post("/assets/{asset_id}/link", **route_docs(Link, body=LinkRequest))
async def create_link(request: Request, asset_id: str) -> Response:
    """A link that needs no key, and expires."""
    services, caller = await caller_of(request)
    asset = await services.assets.get(caller, asset_id)
    return answer(services.assets.link(asset, (await body_of(request, LinkRequest)).expires_in_seconds))


@router.delete("/assets/{asset_id}/link", **route_docs(Asset))
async def revoke_links(request: Request, asset_id: str) -> Response:
    """Revoke every link to this file made so far, those that providers hold included."""
    services, caller = await caller_of(request)
    asset = await services.assets.get(caller, asset_id)
    await services.assets.revoke_links(asset, caller)
    return answer(render_asset(asset, services.settings.api_url))


@router.head("/links/{token}/{name}", include_in_schema=False)
@router.get("/links/{token}/{name}", **_BYTES_WITHOUT_KEY)
async def open_link(
    request: Request,
    token: str,
    name: str,
    redirect: Annotated[bool, Query(description="A large file may be answered with a redirect.")] = False,
) -> Response:
    """The bytes behind a signed link. `name` is not checked: it is there for programs that go by a file's name."""
    services = services_of(request)
    asset, expires_at = await services.assets.get_by_link(token)
    cache_seconds = services.settings.files.cache_seconds
    for_pages = {
        "cache-control": f"private, max-age={max(0, min(cache_seconds, int(expires_at - time.time())))}",
        "cross-origin-resource-policy": "cross-origin",
    }
    if redirect and _can_follow(request):
        asked = {it: _headers(asset)[it] for it in ("content-type", "content-disposition")}
        asked["cache-control"] = f"private, max-age={cache_seconds}"
        if url := await services.assets.url_in_store(asset, expires_at, asked):
            return RedirectResponse(url, 307, for_pages | {"referrer-policy": "no-referrer"})
    return await send_asset(services, request, asset, for_pages)


def _can_follow(request: Request) -> bool:
    """A presigned URL is for GET alone, a page's `fetch` would need CORS on the bucket, and a key must stay here."""
    return request.method == "GET" and "origin" not in request.headers and "authorization" not in request.headers


@router.post("/files", **route_docs(Asset, body=bytes, statuses=(201, 200), headers=(_KEY,)))
async def upload_file(request: Request, name: Text = None, user: QueryLabel = None) -> Response:
    """Store the request's body as a file, for `{"$asset": ...}` in a job's input. `name` is the file's own."""
    services, caller = await uploader_of(request)
    headers = request.headers
    declared = headers.get("content-type", "")
    if declared.lower().startswith("multipart/"):
        raise Refusal(415, "multipart_not_taken", "Send the file's bytes as the body, as `curl --data-binary` does.")
    if declared == "application/x-www-form-urlencoded":
        declared = ""  # curl sends this type for any body, so it says nothing about the file.
    length, chunks = int(headers.get("content-length", 0)), body_chunks(request)
    if isinstance(caller, TokenCaller):
        # The token's expiry does not stop a slow upload that has begun, but the end of its key does.
        upload = services.uploads.upload_once(caller, chunks, declared, length, name, user)
        asset, is_new = await services.authenticator.while_valid(caller.key_id, upload)
        link = services.assets.ready_link(asset, datetime.now(UTC))
        return answer(file_for_browser(render_asset(asset, ""), link), 201 if is_new else 200)
    asset, is_new = await services.uploads.upload(
        caller, chunks, headers.get("idempotency-key"), declared, length, name, user=user
    )
    return answer(render_asset(asset, services.settings.api_url), 201 if is_new else 200)


@router.delete("/assets/{asset_id}", **route_docs(Receipt))
async def erase_upload(request: Request, asset_id: str) -> Response:
    """Erase an uploaded file."""
    services, caller = await caller_of(request)
    return answer(await services.erasure.erase_upload(caller, await services.assets.get(caller, asset_id)))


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


_RANGE = re.compile(r"bytes=(\d{0,40})-(\d{0,40})")  # Some clients write "to the end" as 2**63 - 1.
_SHOWN_INLINE = re.compile(r"(image|audio|video)/(?!.*xml).*|text/plain|application/json")


async def send_asset(
    services: Services, request: Request, asset: AssetRow, own_headers: dict[str, str] | None = None
) -> Response:
    headers = _headers(asset) | (own_headers or {})
    cached = {tag.strip().removeprefix("W/") for tag in request.headers.get("if-none-match", "").split(",")}
    if headers["etag"] in cached or "*" in cached:
        return Response(status_code=304, headers={"etag": headers["etag"], "cache-control": headers["cache-control"]})
    is_unchanged = request.headers.get("if-range", headers["etag"]) == headers["etag"]
    span = requested_span(request.headers.get("range", ""), asset.size) if is_unchanged else None
    if span is not None and not span:
        return Response(status_code=416, headers={"content-range": f"bytes */{asset.size}"})
    status = 200 if span is None else 206
    if span:
        headers["content-range"] = f"bytes {span[0]}-{span[-1]}/{asset.size}"
    span = span or range(asset.size)
    headers["content-length"] = str(len(span))
    if request.method == "HEAD":
        return Response(status_code=status, headers=headers)
    chunks = services.assets.read(asset, span.start, len(span))
    try:
        # Read ahead, so that a failing store gives an error and not a 200 that breaks off.
        first = await anext(chunks, b"")
    except ObjectMissing:
        raise Refusal(500, "object_missing", f"The store has lost the object of {asset.asset_id}.") from None
    if len(first) == len(span):
        await chunks.aclose()
        return Response(first, status, headers)
    return StreamingResponse(_joined(first, chunks), status, headers)


def _headers(asset: AssetRow) -> dict[str, str]:
    disposition = "inline" if _SHOWN_INLINE.fullmatch(asset.content_type) else "attachment"
    name = file_name(asset)
    named = f'filename="{name}"' if name.isascii() else f"filename*=UTF-8''{quote(name)}"
    return {
        "content-type": asset.content_type,
        "content-disposition": f"{disposition}; {named}",
        # A stored page or SVG must never run on our origin.
        "content-security-policy": "sandbox; default-src 'none'; img-src 'self'; media-src 'self'",
        "x-content-type-options": "nosniff",
        "cache-control": "private, no-cache",
        "referrer-policy": "no-referrer",
        "accept-ranges": "bytes",
        "etag": f'"{asset.sha256}"',
    }


def requested_span(range_header: str, size: int) -> range | None:
    """Return the bytes that a Range header asks for.

    None means the whole file, which is also the answer to several ranges. An empty range means that the file has no
    such bytes.
    """
    asked = _RANGE.fullmatch(range_header.strip())
    if not asked:
        return None
    first, last = asked.groups()
    if not first:
        return range(max(size - int(last), 0), size) if last else None
    if last and int(last) < int(first):
        return None
    return range(int(first), min(int(last) + 1, size) if last else size)


async def _joined(first: bytes, rest: AsyncGenerator[bytes]) -> AsyncIterator[bytes]:
    async with aclosing(rest):
        async for chunk in preceded_by(first, rest):
            yield chunk
