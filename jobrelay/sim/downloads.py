"""Serves one output file, whole or by range, under the file faults."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from urllib.parse import quote

from aiohttp import web

from jobrelay.sim.dice import Dice
from jobrelay.sim.faults import HANG_UP
from jobrelay.sim.files import File
from jobrelay.sim.png import BLOCK_BYTES
from jobrelay.sim.server import hang_up

TRICKLE_SECONDS = 0.2


async def serve_file(
    request: web.Request,
    file: File,
    dice: Dice,
    occasion: str,
    name: str | None = None,
    on_whole: Callable[[], None] = lambda: None,
) -> web.StreamResponse:
    """`on_whole` is called as the file's last byte goes out."""
    failure = dice.next_failure("download")
    if failure or (failure is None and dice.strikes("file_5xx", occasion)):
        return web.Response(status=failure or 503, text="The file cannot be served.")

    headers = {"Content-Type": file.content_type, "ETag": f'"{file.name}"'}
    if name:
        headers["Content-Disposition"] = f"attachment; filename*=UTF-8''{quote(name)}"
    status, start, stop = 200, 0, file.size
    if dice.faults.range_requests:
        headers["Accept-Ranges"] = "bytes"
        if wanted := _wanted_range(request, headers["ETag"]):
            start, stop, _ = wanted.indices(file.size)
            if start >= stop:
                return web.Response(status=416, headers={"Content-Range": f"bytes */{file.size}"})
            status = 206
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{file.size}"

    truncated = failure == HANG_UP or dice.strikes("truncated_file", occasion)
    stalled = not truncated and dice.strikes("stalled_file", occasion)
    trickling = not truncated and not stalled and dice.strikes("trickling_file", occasion)
    if stop - start <= BLOCK_BYTES and not (truncated or stalled or trickling):
        if stop == file.size:
            on_whole()
        return web.Response(status=status, headers=headers, body=b"".join(file.pieces(start, stop)))

    response = web.StreamResponse(status=status, headers=headers)
    response.content_length = stop - start
    half = (start + stop) // 2
    with suppress(ConnectionError):
        await response.prepare(request)
        write = _trickle if trickling else _write
        await write(response, file.pieces(start, half))
        if truncated:
            hang_up(request)
            return response
        if stalled:
            await dice.until_lifted("stalled_file")
        await write(response, file.pieces(half, stop - 1))
        # A client may leave as soon as it has the last byte, which cancels this handler.
        if stop == file.size:
            on_whole()
        await write(response, file.pieces(stop - 1, stop))
    return response


def _wanted_range(request: web.Request, etag: str) -> "slice[int | None, int | None, int | None] | None":
    """HTTP lets a server ignore a range that it cannot read, and obliges it to when the file has changed."""
    if "Range" not in request.headers or request.headers.get("If-Range", etag) != etag:
        return None
    try:
        return request.http_range
    except ValueError:
        return None


async def _write(response: web.StreamResponse, pieces: Iterable[bytes]) -> None:
    for piece in pieces:
        await response.write(piece)
        # A write to a fast reader never waits, and would starve every other request.
        await asyncio.sleep(0)


async def _trickle(response: web.StreamResponse, pieces: Iterable[bytes]) -> None:
    for piece in pieces:
        for byte in piece:
            await response.write(bytes([byte]))
            await asyncio.sleep(TRICKLE_SECONDS)
