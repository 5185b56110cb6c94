"""The create, read, list, cancel and download that all simulators share, with their faults."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from typing import Any, Generic

import msgspec
from aiohttp import web

from jobrelay.sim.dice import Dice
from jobrelay.sim.downloads import serve_file
from jobrelay.sim.faults import HANG_UP, CallKind
from jobrelay.sim.job import J
from jobrelay.sim.lifecycle import Lifecycle
from jobrelay.sim.limiter import CreateLimiter
from jobrelay.sim.refusal import Refusal, invalid
from jobrelay.sim.server import NoReply


class Desk(Generic[J]):
    def __init__(self, dice: Dice, lifecycle: Lifecycle[J]) -> None:
        self.jobs: dict[str, J] = {}
        self.bills: list[tuple[str, dict[str, Any]]] = []
        self._dice = dice
        self._faults = dice.faults
        self._lifecycle = lifecycle
        self._limiter = CreateLimiter(dice.faults)

    async def create(self, job: J) -> J:
        if job.quota in self._faults.throttled_models:
            self._dice.injected["throttled_models"] += 1
            raise self._failure(429)
        async with self.writing(job.input) as job.occasion:
            job.set_clock(timedelta(seconds=self._faults.clock_offset_seconds))
            if job.model in self._faults.missing_models:
                raise Refusal(404, f"There is no model {job.model}.")
            if job.script.reject is not None:
                raise invalid("input", job.script.reject)
            self.jobs[job.id] = job
            self.bills.append((job.id, job.input))
            await self._lifecycle.launch(job)
        return job

    @asynccontextmanager
    async def writing(self, content: object) -> AsyncIterator[str]:
        """Apply a create's faults. Those before the block refuse it, and those after it spoil its reply."""
        lose_reply = self.fail_next("create")
        # These refusals depend on timing, so they must not count as tries in the seeded draws.
        self._check_account()
        occasion = self._dice.occasion(msgspec.json.encode(content, order="sorted"))
        if self._dice.strikes("create_429", occasion):
            raise self._failure(429)
        if self._dice.strikes("create_5xx", occasion):
            raise Refusal(503)
        yield occasion
        if self._dice.strikes("slow_create", occasion):
            await asyncio.sleep(self._faults.slow_seconds)
        if lose_reply or self._dice.strikes("lost_create_reply", occasion):
            raise NoReply
        if self._dice.strikes("create_5xx_after", occasion):
            raise Refusal(502)

    def find(self, id: str) -> J:
        if id not in self.jobs:
            raise Refusal(404)
        return self.jobs[id]

    def read(self, job: J, kind: CallKind = "read") -> J:
        job.reads += 1
        self.admit(kind)
        if self._dice.is_missing("read_404", job.occasion):
            raise Refusal(404)
        occasion = f"{job.occasion}/{job.reads}"
        if self._dice.strikes("read_429", occasion):
            raise self._failure(429)
        if self._dice.strikes("read_5xx", occasion):
            raise Refusal(503)
        return job

    def listed(self) -> list[J]:
        """The jobs that a listing shows by now, oldest first."""
        newest = self.listed_until()
        return [job for job in self.jobs.values() if job.created_at <= newest]

    def listed_until(self) -> datetime:
        """Admit a listing, and give the time of the newest thing that it may show."""
        self.admit("list")
        seconds_ahead = self._faults.clock_offset_seconds - self._faults.list_delay_seconds
        return datetime.now(UTC) + timedelta(seconds=seconds_ahead)

    async def cancel(self, job: J) -> bool:
        """Return whether the cancel came before the job's end."""
        job.cancels += 1
        lose_reply = self.fail_next("cancel")
        if self._dice.strikes("hanging_cancel", f"{job.occasion}/{job.cancels}"):
            await self._dice.until_lifted("hanging_cancel")
        if self._faults.finish_before_cancel:
            self._lifecycle.end(job, job.script.status)
        job.cancel_requested = True
        in_time = not job.ended
        if not (self._faults.slow_cancel and job.status == "processing"):
            self._lifecycle.end(job, "canceled")
        if lose_reply:
            raise NoReply
        return in_time

    async def cancel_or_refuse(self, job: J) -> J:
        """Cancel, and answer a late cancel with `cancel_finished_status`."""
        if not await self.cancel(job) and self._faults.cancel_finished_status != 200:
            raise Refusal(self._faults.cancel_finished_status, "The job has already ended.")
        return job

    async def download(self, request: web.Request, job: J, index: int) -> web.StreamResponse:
        job.downloads += 1
        if not job.is_fetchable(index) or self._dice.is_missing("file_404", f"{job.occasion}/{index}"):
            raise Refusal(404)
        return await serve_file(
            request,
            job.file(index),
            self._dice,
            f"{job.occasion}/{job.downloads}",
            # A presigned link has no name in it.
            name=job.file_name(index) if job.script.presigned and job.script.names else None,
            on_whole=lambda: job.whole_downloads.update([index]),
        )

    def admit(self, kind: CallKind) -> None:
        """Apply `fail_next` to a call that changes nothing."""
        if self.fail_next(kind):
            raise NoReply

    def fail_next(self, kind: CallKind) -> bool:
        """Raise the next scripted failure, if any. Return whether it is to lose the reply instead."""
        status = self._dice.next_failure(kind)
        if status:
            raise self._failure(status)
        return status == HANG_UP

    def _failure(self, status: int) -> Refusal:
        return Refusal(status, retry_after=self._faults.retry_after_seconds if status == 429 else None)

    def _check_account(self) -> None:
        if self._faults.account_status:
            self._dice.injected["account_status"] += 1
            raise Refusal(self._faults.account_status)
        if seconds := self._limiter.take():
            self._dice.injected["creates_per_second"] += 1
            raise Refusal(429, retry_after=math.ceil(seconds))
