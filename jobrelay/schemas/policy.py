"""The timings that `decide` follows for one provider account."""

import math

from msgspec import Struct

from jobrelay.schemas.settings import TimingSettings


class Policy(Struct, frozen=True):
    timing: TimingSettings
    deadline_seconds: float
    has_webhooks: bool
    can_read: bool = True
    longer_deadlines: tuple[tuple[str, float], ...] = ()  # For models whose names start so.
    keeps_seconds: float | None = None  # The shortest that a result lasts after its job's end.

    @property
    def unread_seconds_max(self) -> float:
        """How long a job's status reads may fail before a review opens."""
        return min(self.timing.copy_stalled_seconds, (self.keeps_seconds or math.inf) / 3)

    def deadline_for(self, model: str) -> float:
        longer = (seconds for start, seconds in self.longer_deadlines if model.startswith(start))
        return max([self.deadline_seconds, *longer])
