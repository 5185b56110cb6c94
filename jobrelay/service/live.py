"""Streams a running job's text, logs and progress. Each character of the output is sent once, in order."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

import msgspec

from jobrelay.adapters.outputs import holds_files
from jobrelay.adapters.types import Live
from jobrelay.net.http import CallFailed
from jobrelay.schemas.records import JobRecord
from jobrelay.schemas.text import JsonText
from jobrelay.schemas.views import LiveOutput
from jobrelay.service.assets import Assets
from jobrelay.service.jobs import Jobs
from jobrelay.service.waiter import Waiter
from jobrelay.workers.live import LiveOutputs

TICK_SECONDS = 0.5
QUIET_SECONDS = 10
TOKENS_QUEUED_MAX = 1000


class Piece(NamedTuple):
    kind: Literal["output", "logs", "progress"]
    text: str


class _Cursor:
    """Remembers what a reader has been sent, since the provider's stream, status and result repeat the same text."""

    def __init__(self) -> None:
        self._output_chars = 0
        self._shown = Live()

    def of_token(self, start: int, token: str) -> Iterator[Piece]:
        if start <= self._output_chars < start + len(token):
            yield Piece("output", token[self._output_chars - start :])
            self._output_chars = start + len(token)

    def of_output(self, output: JsonText | None) -> Iterator[Piece]:
        value, start = msgspec.json.decode(output or "null"), 0
        tokens = value if isinstance(value, list) else [value]
        if all(isinstance(token, str) for token in tokens):
            for token in tokens:
                yield from self.of_token(start, token)
                start += len(token)

    def of_status(self, now: Live) -> Iterator[Piece]:
        yield from self.of_output(now.output)
        before, self._shown = self._shown, now
        if logs := (now.logs or "").removeprefix(before.logs or ""):
            yield Piece("logs", logs)
        if now.progress not in (None, before.progress):
            yield Piece("progress", str(now.progress))


class LiveJobs:
    def __init__(self, outputs: LiveOutputs, jobs: Jobs, assets: Assets, waiter: Waiter) -> None:
        self.outputs = outputs
        self._jobs = jobs
        self._assets = assets
        self._waiter = waiter

    async def now(self, job: JobRecord) -> LiveOutput:
        shown = await self.outputs.of(job)
        return LiveOutput(msgspec.Raw(shown.output or "null"), shown.logs, shown.progress)

    async def follow(self, job_id: str) -> AsyncIterator[Piece | JobRecord | None]:
        """Yield the job's pieces from its start, and then the ended job. None asks for a keep-alive.

        Only text comes as `output`; files are in the ended job. The stream ends early if the process is stopping.
        """
        cursor, streaming, spoke_at = _Cursor(), None, 0.0
        tokens: asyncio.Queue[tuple[int, str]] = asyncio.Queue(TOKENS_QUEUED_MAX)
        try:
            while not self._waiter.stopped:
                job = await self._jobs.load(job_id)
                if job.row.finished_at:
                    has_files = any(asset.position is not None for asset in job.assets)
                    for piece in cursor.of_output(None if has_files else await self._assets.whole_output(job)):
                        yield piece
                    yield job
                    return
                shown = await self.outputs.of(job)
                for piece in cursor.of_status(shown):
                    yield piece
                if time.monotonic() - spoke_at > QUIET_SECONDS:
                    spoke_at = time.monotonic()
                    yield None
                if shown.stream_url and streaming is None:
                    streaming = asyncio.create_task(self._read_stream(job, shown.stream_url, tokens))
                if streaming is None or (streaming.done() and tokens.empty()):
                    await self._waiter.wait(job_id, TICK_SECONDS)
                    continue
                tick_at = time.monotonic() + TICK_SECONDS
                with suppress(TimeoutError):
                    while True:
                        for piece in cursor.of_token(*await asyncio.wait_for(tokens.get(), tick_at - time.monotonic())):
                            yield piece
        finally:
            if streaming:
                streaming.cancel()

    async def _read_stream(self, job: JobRecord, url: str, tokens: asyncio.Queue[tuple[int, str]]) -> None:
        """Queue the provider's tokens. If its stream breaks, status reads supply the rest of the text."""
        start = 0
        with suppress(CallFailed):
            async for token in self.outputs.accounts[job.row.provider].adapter.tokens(url):
                if start == 0 and holds_files(token):
                    return
                await tokens.put((start, token))
                start += len(token)
