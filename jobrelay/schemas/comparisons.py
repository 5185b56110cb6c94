"""How a route's providers compare: its canary arms, and its jobs beside their shadows."""

from collections.abc import Iterator
from datetime import datetime

from msgspec import Struct

from jobrelay.schemas.thresholds import Thresholds


class Arm(Struct, kw_only=True):
    """One provider and model. `jobs` counts those that completed or failed. Times and files are of completed jobs."""

    provider: str
    model: str
    jobs: int
    failure_rate: float
    seconds_p50: float | None
    seconds_p95: float | None
    seconds_p99: float | None
    files_per_job: float | None
    bytes_per_job: float | None  # The median.
    file_types: list[str]
    open_jobs: int = 0
    hung_jobs: int = 0  # Open jobs that were created before the comparison's `hung_before`.

    @property
    def failed(self) -> int:
        return round(self.jobs * self.failure_rate)

    @property
    def hung_share(self) -> float:
        return self.hung_jobs / (self.jobs + self.open_jobs)


class Pairs(Struct, kw_only=True):
    """Jobs of one arm and their shadows, where both have ended. File agreement is among pairs that both completed."""

    original: Arm
    shadow: Arm
    states_agree: float
    file_counts_agree: float | None
    file_types_agree: float | None


class Comparison(Struct, kw_only=True):
    route: str
    since: datetime
    arms: list[Arm]  # The busiest comes first, and the others are compared with it.
    shadows: list[Pairs]
    shadow_arms: list[Arm] = []  # Every shadow, whether or not its pair has ended.
    hung_before: datetime | None = None

    @property
    def has_rivals(self) -> bool:
        return len(self.arms) > 1 or bool(self.shadow_arms)


def breaches(comparison: Comparison, limits: Thresholds) -> Iterator[str]:
    if len(comparison.arms) < 2 and not comparison.shadows:
        yield "There is nothing to compare: no second target and no shadow has ended a job."
    for arm in comparison.arms[1:]:
        base, name = comparison.arms[0], _named(arm)
        yield from (f"{name} {problem}" for problem in _worse(base, arm, limits))
        if arm.file_types != base.file_types and None not in (arm.files_per_job, base.files_per_job):
            made, expected = (", ".join(it.file_types) or "no files" for it in (arm, base))
            yield f"{name} makes {made}, against {expected}."
        if _ratio(arm.files_per_job, base.files_per_job) > limits.size_ratio_max:
            yield f"{name} makes {arm.files_per_job:.2f} files a job, against {base.files_per_job:.2f}."
    for pairs in comparison.shadows:
        name = f"As the shadow of {_named(pairs.original)}, {_named(pairs.shadow)}"
        yield from (f"{name} {problem}" for problem in _worse(pairs.original, pairs.shadow, limits))
        shares = {
            "end states": pairs.states_agree,
            "file counts": pairs.file_counts_agree,
            "file types": pairs.file_types_agree,
        }
        for what, share in shares.items():
            if share is not None and share < limits.agreement_min:
                yield f"{name} agrees on {what} in {share:.1%} of pairs, under {limits.agreement_min:.1%}."
    usual = comparison.arms[0].hung_share if comparison.arms else 0
    for arm in (*comparison.arms[1:], *comparison.shadow_arms):
        if arm.hung_share - usual > limits.failure_gap_max:
            yield f"{_named(arm)} leaves {arm.hung_share:.1%} of jobs hanging, against {usual:.1%}."


def _named(arm: Arm) -> str:
    return f"{arm.model} at {arm.provider}"


def _worse(base: Arm, arm: Arm, limits: Thresholds) -> Iterator[str]:
    if arm.jobs < limits.jobs_min:
        yield f"has {arm.jobs} ended jobs, and {limits.jobs_min} are needed to judge it."
    if arm.failure_rate - base.failure_rate > limits.failure_gap_max:
        yield f"fails {arm.failure_rate:.1%} of jobs, against {base.failure_rate:.1%}."
    if arm.seconds_p95 and base.seconds_p95 and arm.seconds_p95 / base.seconds_p95 > limits.latency_ratio_max:
        yield f"takes {arm.seconds_p95:.1f} seconds at the 95th percentile, against {base.seconds_p95:.1f}."
    if _ratio(arm.bytes_per_job, base.bytes_per_job) > limits.size_ratio_max:
        yield f"makes {arm.bytes_per_job:.0f} bytes a job, against {base.bytes_per_job:.0f}."


def _ratio(one: float | None, other: float | None) -> float:
    """Divide the larger by the smaller."""
    if one is None or other is None or one == other:
        return 1
    return max(one, other) / min(one, other) if min(one, other) else float("inf")
