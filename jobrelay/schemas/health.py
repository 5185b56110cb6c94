"""How each model is doing at each account, and when that counts as trouble."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

Level = Literal["failing", "degraded", "healthy"]

# A model counts as failing by its latest ends, so that neither an outage nor its end hides in an average.
LATEST_ENDS = 20
FAILING_JOBS_MIN = 3
FAILING_SHARE = 0.5
DEGRADED_SHARE = 0.1


class LastError(Struct, frozen=True):
    job_id: str
    message: str
    at: datetime | None = None


class ModelHealth(Struct, frozen=True, kw_only=True):
    """The jobs that completed or failed in a span of time, and those that are open. Shadows count too."""

    provider: str
    model: str
    completed: int
    failed: int
    latest: int
    latest_failed: int
    last_failure: LastError | None = None
    open: int = 0
    open_shadows: int = 0
    erring: int = 0  # Open jobs whose last call failed.
    last_error: LastError | None = None
    hung: int = 0  # Open jobs that were created before `hung_before`.
    hung_before: datetime

    @property
    def fails_often(self) -> bool:
        return _are_many(self.latest_failed, self.latest) or _are_many(self.failed, self.failed + self.completed)

    @property
    def level(self) -> Level:
        now = ((self.latest_failed, self.latest), (self.erring, self.open))
        if any(bad >= max(FAILING_JOBS_MIN, FAILING_SHARE * total) for bad, total in now):
            return "failing"
        is_stuck = _are_many(self.erring, self.open) or _are_many(self.hung, self.open)
        return "degraded" if self.fails_often or is_stuck else "healthy"


def _are_many(bad: int, total: int) -> bool:
    return bad > 0 and bad >= DEGRADED_SHARE * total


def account_level(models: list[ModelHealth]) -> Level:
    """An account is failing or healthy only if all of its models are."""
    levels = {it.level for it in models}
    return levels.pop() if len(levels) == 1 else "degraded"
