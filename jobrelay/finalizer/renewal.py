"""Asks the provider about a link that is dead: it may have a fresh one, or say that the output is removed."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from jobrelay.adapters.outputs import OutputFile, Path
from jobrelay.runtime.http import CallFailed
from jobrelay.schemas.errors import Unavailable

FRESH_SECONDS = 10


class FreshLinks:
    """One status read serves all of a job's files. `read_files` gives None once the provider has removed them."""

    def __init__(self, read_files: Callable[[], Awaitable[list[OutputFile] | None]]) -> None:
        self._read_files = read_files
        self._links: dict[Path, str] | None = {}
        self._stale_at = 0.0
        self._reading = asyncio.Lock()

    async def of(self, file: OutputFile) -> str | None:
        """The file's latest link. A read that fails, even with a 404, proves nothing, so the old link stands."""
        async with self._reading:
            if time.monotonic() >= self._stale_at:
                with suppress(CallFailed, Unavailable, TimeoutError):
                    async with asyncio.timeout(FRESH_SECONDS):
                        files = await self._read_files()
                    links = {it.path: it.text for it in files or () if it.kind in ("url", "api", "maybe")}
                    self._links = None if files is None else links
                self._stale_at = time.monotonic() + FRESH_SECONDS
        return None if self._links is None else self._links.get(file.path, file.text)
