"""Reads a stream of server-sent events."""

import re
from collections.abc import AsyncIterator
from typing import NamedTuple

_LINE_END = re.compile(rb"\r\n?|\n")


class ServerEvent(NamedTuple):
    name: str
    data: str


async def server_events(chunks: AsyncIterator[bytes]) -> AsyncIterator[ServerEvent]:
    """An event that the stream's end cuts short is dropped."""
    name, data = "", list[str]()
    async for line in _lines(chunks):
        field, _, value = line.partition(":")
        if field == "event":
            name = value.removeprefix(" ")
        elif field == "data":
            data.append(value.removeprefix(" "))
        elif not line and (name or data):
            yield ServerEvent(name or "message", "\n".join(data))
            name, data = "", []


async def _lines(chunks: AsyncIterator[bytes]) -> AsyncIterator[str]:
    line, was_cr = bytearray(), False
    async for chunk in chunks:
        # A line's end may be split between two chunks.
        *ended, rest = _LINE_END.split(chunk.removeprefix(b"\n") if was_cr else chunk)
        was_cr = chunk.endswith(b"\r")
        for piece in ended:
            yield (line + piece).decode(errors="replace")
            line.clear()
        line += rest
