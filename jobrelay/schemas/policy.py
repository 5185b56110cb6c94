"""The timings that `decide` follows for one provider account."""

from msgspec import Struct

from jobrelay.schemas.settings import TimingSettings


class Policy(Struct, frozen=True):
    timing: TimingSettings
    deadline_seconds: float
    has_webhooks: bool
    can_read: bool = True
    longer_deadlines: tuple[tuple[str, float], ...] = ()  # For models whose names start so.

    def deadline_for(self, model: str) -> float:
        longer = (seconds for start, seconds in self.longer_deadlines if model.startswith(start))
        return max([self.deadline_seconds, *longer])
