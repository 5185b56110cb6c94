"""Follows one real job from its create to its files, one step at a time. It never sends a create twice."""

import asyncio
import itertools
import socket
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec

from jobrelay.adapters.input_files import hand_over
from jobrelay.recording.assumptions import last_steps_for
from jobrelay.recording.listener import taking_webhooks
from jobrelay.recording.plan import Plan
from jobrelay.recording.records import Exchange, Step, StepKind
from jobrelay.recording.steps import Steps
from jobrelay.recording.transports import Recorder, transports_from
from jobrelay.schemas.backoff import backoff_seconds
from jobrelay.schemas.errors import JobrelayError
from jobrelay.schemas.states import is_end
from jobrelay.schemas.text import parse_exactly
from jobrelay.workers.lookup import CLOCK_SKEW

# A person is waiting, so polls are closer together than an installation's.
POLL_SECONDS_MAX = 10
POLL_GROWTH = 1.5
FILE_TRIES = 4

# It is given each masked step, and whether that only repeats the last step of its kind.
OnStep = Callable[[Step, bool], None]


async def try_job(plan: Plan, listener: socket.socket | None, folder: Path, on_step: OnStep, *, cancel: bool) -> None:
    """Fill in `plan.recording`, and save the job's files in `folder`. If this is interrupted, it cancels the job."""
    recorder = Recorder()
    async with AsyncExitStack() as stack:
        # The store is beside `folder`, so that a file is moved there and not copied.
        store_folder = Path(stack.enter_context(TemporaryDirectory(prefix=".jobrelay-try-", dir=folder.parent)))
        run = _Run(plan, recorder, store_folder, folder, on_step)
        stack.enter_context(transports_from(recorder.transport))
        stack.push_async_callback(plan.adapter.close)
        stack.push_async_callback(run.steps.store.close)
        await run.steps.store.prepare()
        if listener:
            bytes_max = plan.settings.limits.body_bytes_max
            await stack.enter_async_context(taking_webhooks(listener, bytes_max, run.is_ours, run.webhooks))
        try:
            await run.run(cancel=cancel)
        except asyncio.CancelledError:
            if run.is_open:
                await run.take("cancel")
            raise


class _Run:
    def __init__(self, plan: Plan, recorder: Recorder, store_folder: Path, folder: Path, on_step: OnStep) -> None:
        self.steps = Steps(plan.adapter, plan.settings, plan.recording, store_folder)
        self.steps.input_files = plan.files
        self.webhooks = asyncio.Queue[Exchange]()
        self._plan = plan
        self._adapter = plan.adapter
        self._timing = plan.adapter.policy.timing
        self._recording = plan.recording
        self._recorder = recorder
        self._store_folder = store_folder
        self._folder = folder
        self._on_step = on_step
        self._started_at = self._created_at = time.monotonic()
        self._is_listing = False

    @property
    def is_open(self) -> bool:
        return self.steps.job is not None and self.steps.end is None

    def is_ours(self, path: str, body: bytes) -> bool:
        """An account's webhooks are about all of its jobs, and the others' are not ours to take."""
        if not path.rstrip("/").endswith(self._plan.webhook_path):
            return False
        return bool(self._recording.webhook_url or (self.steps.job and self.steps.job.id.encode() in body))

    async def run(self, *, cancel: bool) -> None:
        if not await self._create():
            return
        if cancel and self.is_open:
            await self.take("cancel")
        await self._follow()
        if self.steps.end is None:
            return
        for path in list(self.steps.files)[: self._adapter.limits.job_files_max]:
            await self._save_file(path)
        await self._wait_for_last_webhook()
        while await self._list():
            await asyncio.sleep(self._timing.poll_first_seconds)
        for kind in last_steps_for(self._recording, self.steps.end.observation.state):
            await self.take(kind)

    async def take(self, kind: StepKind, webhook: Exchange | None = None, **given: Any) -> Step:
        """Take a step, and add it to the recording masked. It is returned as it was."""
        step = self._recorder.step = Step(kind, given, seconds=round(time.monotonic() - self._started_at, 3))
        try:
            if webhook:
                step.exchanges.append(webhook)
                await self._verify(step, webhook)
            await self.steps.take(step)
            if key := step.measured.pop("key", None):
                step.measured["saved_as"] = str(self._move_out(key, step.measured.pop("name")))
        finally:
            self._keep(step)
        return step

    def _keep(self, step: Step) -> None:
        if step.kind == "list" and self.steps.job:
            for reply in filter(None, (it.reply for it in step.exchanges)):
                reply.body = _without_other_jobs(reply.body, self.steps.job.id)
        masked, steps = self._plan.masker.step(step), self._recording.steps
        # A long job's polls would fill the recording, so one that only repeats the step before it is left out.
        is_repeat = step.kind == "read" and steps[-1].kind == "read" and steps[-1].reading == masked.reading
        if not is_repeat:
            steps.append(masked)
        self._on_step(masked, is_repeat)

    async def _create(self) -> bool:
        plan, model, job_input = self._plan, self._recording.model, self._plan.input
        files = [{"link": link, "name": it.name, "content_type": it.content_type} for link, it in plan.files.items()]
        if not self._adapter.takes_file_bytes(model):
            for file in files:
                if not self._adapter.traits.upload_bytes_max:
                    url = await hand_over(self._adapter, plan.files[file["link"]])
                elif not (url := (await self.take("upload", None, **file)).reading.get("url", "")):
                    return False
                job_input = job_input.replace(f'"{file["link"]}"', msgspec.json.encode(url).decode())
            files = []
        await self.take("create", input=job_input, files=files)
        self._created_at = time.monotonic()
        self._is_listing = self._adapter.where_to_find(model, job_input) is not None
        return self.steps.job is not None

    async def _follow(self) -> None:
        """Stop at the end, at the account's deadline, or when the status has been unreadable for too long."""
        timing, read_at = self._timing, time.monotonic()
        deadline = self._created_at + self._adapter.policy.deadline_for(self._recording.model)
        longest = min(POLL_SECONDS_MAX, timing.poll_interval_seconds_max)
        for tries in itertools.count():
            await self._list()
            if not self.is_open or time.monotonic() - read_at > timing.missing_grace_seconds:
                return
            if time.monotonic() > deadline:
                await self.take("cancel")
                return
            await self._take_webhook(backoff_seconds(tries, timing.poll_first_seconds, longest, growth=POLL_GROWTH))
            if not self._adapter.traits.can_read or "outcome" not in (await self.take("read")).reading:
                read_at = time.monotonic()

    async def _take_webhook(self, seconds: float) -> None:
        try:
            async with asyncio.timeout(seconds):
                webhook = await self.webhooks.get()
        except TimeoutError:
            return
        await self.take("webhook", webhook)

    async def _verify(self, step: Step, webhook: Exchange) -> None:
        headers = {name.encode("latin-1"): it.encode("latin-1") for name, it in webhook.request.headers.items()}
        try:
            await self._adapter.verify(headers, webhook.request.content, has_token=bool(self._recording.webhook_url))
        except JobrelayError as refusal:
            step.given["refusal"] = str(refusal)

    async def _wait_for_last_webhook(self) -> None:
        def has_come() -> bool:
            last = [step.reading for step in self._recording.steps_of("webhook")][-1:]
            return any(is_end(it.get("state")) or it.get("only_a_hint") or "outcome" in it for it in last)

        until = time.monotonic() + self._timing.end_grace_seconds
        while self._recording.took_webhooks and (not self.webhooks.empty() or not has_come()):
            if (seconds := until - time.monotonic()) <= 0:
                return
            await self._take_webhook(seconds)

    async def _list(self) -> bool:
        """Look for the job as a search for a lost create would. Return whether to look again."""
        if self._is_listing:
            waited = time.monotonic() - self._created_at
            after, before = self._recording.started_at - CLOCK_SKEW, datetime.now(UTC) + CLOCK_SKEW
            given = {"after": after.isoformat(), "before": before.isoformat()}
            step = await self.take("list", None, **given, is_overdue=waited >= self._timing.settle_seconds)
            is_final = step.given["is_overdue"] or step.measured.get("has_more")
            self._is_listing = step.reading.get("listed") is False and not is_final
        return self._is_listing

    async def _save_file(self, path: str) -> None:
        for tries in range(FILE_TRIES):
            await asyncio.sleep(tries * self._timing.poll_first_seconds)
            if not (await self.take("file", path=path)).reading.get("may_pass"):
                return

    def _move_out(self, key: str, name: str) -> Path:
        self._folder.mkdir(exist_ok=True)
        names = (self._folder / (f"{number}-{name}" if number else name) for number in itertools.count())
        return (self._store_folder / key).rename(next(path for path in names if not path.exists()))


def _without_other_jobs(body: str, provider_job_id: str) -> str:
    """A list shows the whole account's jobs, with their inputs. Only the item that names ours is kept."""

    def pruned(value: Any) -> Any:
        if isinstance(value, list):
            return [item for item in value if provider_job_id in msgspec.json.encode(item).decode()]
        return {name: pruned(item) for name, item in value.items()} if isinstance(value, dict) else value

    with suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.encode(pruned(parse_exactly(body))).decode()
    return body
