"""Sends a stored file: whole, in part, or not at all if the caller has it."""

import re
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from urllib.parse import quote

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from jobrelay.finalizer.writer import preceded_by
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.records import AssetRow
from jobrelay.schemas.render import file_name
from jobrelay.service.services import Services
from jobrelay.storage.base import ObjectMissing

_RANGE = re.compile(r"bytes=(\d{0,40})-(\d{0,40})")  # Some clients write "to the end" as 2**63 - 1.
_SHOWN_INLINE = re.compile(r"(image|audio|video)/(?!.*xml).*|text/plain|application/json")


async def send_asset(services: Services, request: Request, asset: AssetRow) -> Response:
    headers = _headers(asset)
    if {headers["etag"], "*"} & {
        tag.strip().removeprefix("W/") for tag in request.headers.get("if-none-match", "").split(",")
    }:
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
    """The bytes asked for: None for all, empty if there are none such. Several ranges get the whole file."""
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
