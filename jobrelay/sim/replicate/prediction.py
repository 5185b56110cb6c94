"""The simulator's record of one prediction."""

import base64
import os
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from jobrelay.sim.png import Png
from jobrelay.sim.script import Script

OPEN = ("starting", "processing")
TERMINAL = ("succeeded", "failed", "canceled", "aborted")
DEFAULT_EVENTS = ("output", "completed")


class Target(NamedTuple):
    model: str
    version: str
    deployment: str | None = None


def _new_id() -> str:
    """Not drawn from the seed: a restarted simulator must not reuse ids that its client has stored."""
    return base64.b32encode(os.urandom(16))[:26].decode().lower()


@dataclass(slots=True, kw_only=True, eq=False)
class Prediction:
    id: str = field(default_factory=_new_id)
    # What its faults are drawn from. Unlike the id, it is the same in every run.
    occasion: str
    target: Target
    input: dict[str, Any]
    script: Script
    webhook: str | None
    webhook_events_filter: tuple[str, ...] | None
    status: str = "starting"
    created_at: datetime
    started_at: datetime | None = None
    completed_at: datetime | None = None
    deadline: datetime | None = None
    data_removed: bool = False
    reads: int = 0
    cancels: int = 0
    downloads: int = 0

    @property
    def ended(self) -> bool:
        return self.status in TERMINAL

    @property
    def events(self) -> tuple[str, ...]:
        return DEFAULT_EVENTS if self.webhook_events_filter is None else self.webhook_events_filter

    def has_output(self, status: str) -> bool:
        """A job that is scripted to end badly leaves an output only if its script names one."""
        return status == "succeeded" or (status == self.script.status and self.script.names_output)

    def file(self, index: int) -> Png:
        return Png(f"{self.id}-{index}", self.script.file_bytes)

    def files(self, status: str) -> list[Png]:
        return [self.file(index) for index in range(self.script.file_count if self.has_output(status) else 0)]

    @property
    def file_sha256s(self) -> list[str]:
        return [file.sha256() for file in self.files(self.status)]
