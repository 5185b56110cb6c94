"""Which webhooks a job sends, and in what order."""

import asyncio
import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar, Generic, Protocol, TypeVar

import msgspec

from jobrelay.sim.dice import Dice
from jobrelay.sim.job import J, Job
from jobrelay.sim.odd_values import with_odd_values
from jobrelay.sim.sender import Message, Sender
from jobrelay.sim.signing import new_message_id
from jobrelay.sim.traits import Traits

# The tasks of the first delivery attempts that start now.
Attempts = list[asyncio.Task[None]]

Sent = TypeVar("Sent", bound=Job, contravariant=True)


class Provider(Protocol[Sent]):
    """The part of a simulator that its webhooks need."""

    dice: Dice
    sender: Sender
    traits: Traits
    webhook_url: str | None
    ends: ClassVar[tuple[str, ...]]

    def output(self, job: Sent, status: str) -> object: ...

    def webhook_body(self, job: Sent, status: str) -> dict[str, object] | None: ...

    def statuses_after_end(self, job: Sent) -> tuple[str, ...]: ...


class Webhooks(Generic[J]):
    def __init__(self, sim: Provider[J]) -> None:
        self._sim = sim

    def started(self, job: J) -> Attempts:
        # The model prints logs as it starts, so one message serves both events.
        return self._progress(job, ("start", "logs"), "start", {})

    def stepped(self, job: J) -> Attempts:
        return self._progress(job, ("output", "logs"), f"step/{job.steps}", {})

    def ended(self, job: J) -> Attempts:
        url = self.address(job)
        if not url:
            return []
        attempts = []
        if "output" in job.events and job.has_output(job.status):
            attempts += self._progress(job, ("output",), "output", {"output": self._sim.output(job, job.status)})
        if "completed" in job.events and job.status not in self._sim.dice.faults.silent_ends:
            end = self.message(job, url, job.status, {})
            attempts += self._sim.sender.dispatch(end, f"{job.occasion}/completed", lambda: self._followers(job, end))
        return attempts

    def address(self, job: J) -> str | None:
        return job.webhook or (self._sim.webhook_url if self._sim.traits.account_webhooks else None)

    def message(self, job: J, url: str, status: str, fields: Mapping[str, object]) -> Message:
        body = self._sim.webhook_body(job, status)
        encoded = b""
        if body is not None:
            encoded = msgspec.json.encode(with_odd_values({**body, **job.script.extra, **fields}, job.script))
        return Message(job.id, status, url, encoded, terminal=status in self._sim.ends)

    def _progress(self, job: J, events: tuple[str, ...], occasion: str, fields: Mapping[str, object]) -> Attempts:
        url = self.address(job)
        if not url or not any(event in job.events for event in events):
            return []
        return self._sim.sender.dispatch(self.message(job, url, "processing", fields), f"{job.occasion}/{occasion}")

    def _followers(self, job: J, end: Message) -> list[Message]:
        dice = self._sim.dice
        followers = [self.message(job, end.url, status, {}) for status in self._sim.statuses_after_end(job)]
        if dice.faults.repeat_terminal_webhook:
            followers.append(replace(end, id=new_message_id()))
        wants_progress = any(event != "completed" for event in job.events)
        if wants_progress and dice.strikes("reordered_webhook", job.occasion):
            followers.append(self.message(job, end.url, "processing", {}))
        if dice.strikes("invalid_webhook", job.occasion):
            followers.append(Message(job.id, "invalid", end.url, _spoiled(job, end.body)))
        return followers


def _spoiled(job: J, body: bytes) -> bytes:
    variants = (
        body[: len(body) // 2],
        b"[" + body + b"]",
        b'{"status":"succeeded"}',
        msgspec.json.encode({"id": job.id, "status": {"code": 7}}),
    )
    return variants[zlib.crc32(job.occasion.encode()) % len(variants)]
