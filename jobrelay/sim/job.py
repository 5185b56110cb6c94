"""A simulator's record of one job. Its status is in neutral words, which each provider's views translate."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, TypeVar
from uuid import uuid4

from jobrelay.sim.files import File, by_extension
from jobrelay.sim.script import Script

Event = Literal["start", "output", "logs", "completed"]

OPEN = ("starting", "processing")
OUTCOMES = ("succeeded", "failed", "canceled")
LOG_LINE = "Simulated step done. "


@dataclass(slots=True, kw_only=True, eq=False)
class Job:
    # The id is random, so that a restarted simulator does not reuse one that its client has stored.
    id: str = field(default_factory=lambda: str(uuid4()))
    # The job's faults are drawn from this text. Unlike the id, it is the same in every run.
    occasion: str = ""
    model: str
    input: dict[str, Any]
    script: Script
    webhook: str | None = None
    events: tuple[str, ...] = ("completed",)
    status: str = "starting"
    created_at: datetime = field(default_factory=lambda: datetime.now(UTC))
    clock_offset: timedelta = timedelta()
    started_at: datetime | None = None
    completed_at: datetime | None = None
    deadline: datetime | None = None
    data_removed: bool = False
    cancel_requested: bool = False
    steps: int = 0
    reads: int = 0
    cancels: int = 0
    downloads: int = 0
    # This counts the complete downloads of each file, by its index.
    whole_downloads: Counter[int] = field(default_factory=Counter)
    # This counts the requests for the page that the job's answer links to.
    page_fetches: int = 0

    @property
    def ended(self) -> bool:
        return self.completed_at is not None

    @property
    def logs(self) -> str:
        size = self.script.logs_bytes
        steps = "".join(f"\nToken {number + 1}" for number in range(self.steps))
        return (LOG_LINE * (size // len(LOG_LINE) + 1))[:size] + steps + self._progress_bar()

    def _progress_bar(self) -> str:
        """A line for each tenth of `bar_seconds` that has passed, as tqdm prints it."""
        if not self.script.bar_seconds:
            return ""
        tenths = int(10 * min(self.seconds_run / self.script.bar_seconds, 1))
        return "".join(f"\n{done * 10:3}%|{'█' * done:10}| {done}/10" for done in range(tenths + 1))

    @property
    def seconds_run(self) -> float:
        return ((self.completed_at or self.now()) - (self.started_at or self.created_at)).total_seconds()

    @property
    def file_count(self) -> int:
        return self.script.file_count

    @property
    def quota(self) -> str:
        """The model or endpoint whose rate limit the job counts against."""
        return self.model

    def now(self) -> datetime:
        """The time on the provider's clock."""
        return datetime.now(UTC) + self.clock_offset

    def set_clock(self, offset: timedelta) -> None:
        self.clock_offset = offset
        self.created_at += offset
        self.deadline = self.deadline and self.deadline + offset

    def on_end(self) -> None:
        """Override this if the job's end changes something else at the provider."""

    def has_output(self, status: str) -> bool:
        """A job that is scripted to end badly leaves an output only if its script names one."""
        return status == "succeeded" or (status == self.script.status and self.script.names_output)

    def file(self, index: int) -> File:
        return by_extension(self.file_name(index), f"{self.id}-{index}", self.script.file_bytes)

    def file_name(self, index: int) -> str:
        return self.script.names[index] if index < len(self.script.names) else f"out-{index}.png"

    def is_fetchable(self, index: int) -> bool:
        """Whether a client that keeps trying gets this file."""
        return index < self.file_count and index not in self.script.gone and not self.data_removed

    def files(self, status: str) -> list[File]:
        return [self.file(index) for index in range(self.file_count if self.has_output(status) else 0)]

    @property
    def file_sha256s(self) -> list[str]:
        return [file.sha256() for file in self.files(self.status)]


J = TypeVar("J", bound=Job)
