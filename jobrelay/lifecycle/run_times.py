"""What recent jobs say about when a model's next job will end."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from itertools import pairwise
from random import Random
from statistics import fmean, median
from typing import Self

from msgspec import Struct, field

# With fewer samples than this, a model counts as new.
SAMPLES_MIN = 8
# Samples within this ratio share one straight piece of the curve, which smooths out their noise.
PIECE_RATIO = 1.08
# Of the jobs that beat the shortest sample, this share is expected to beat it by far.
FAR_SHARE = 0.2
SAMPLES_MAX = 128
# However many jobs end, the samples reach back about this many run times.
MEMORY_RUNS = 10
# These shares of an account's reads are planned for all open jobs, and on top for awaited ones. The rest is left for
# cancels and lookups, and keeps reads from queueing.
PLANNED_SHARE = 0.6
AWAITED_SHARE = 0.2


class RunTimes(Struct, frozen=True):
    """A distribution, as straight pieces: `shares[i]` of the jobs end within `seconds[i]` of their create.

    The next job is as likely to fall into one gap between the samples as into any other. That includes the gaps before
    the shortest and after the longest, so the last share is below 1, and few samples give a cautious curve.
    """

    seconds: tuple[float, ...]
    shares: tuple[float, ...]
    mean: float
    # With the best placing of reads, a job's mean lag times its number of reads is about this many seconds.
    spread: float

    @classmethod
    def of(cls, samples: Iterable[float]) -> Self | None:
        ordered = sorted(samples)
        if len(ordered) < SAMPLES_MIN:
            return None
        seconds, shares = [0.0, max(ordered[0] / PIECE_RATIO**0.5, 0.001)], [0.0, FAR_SHARE / (len(ordered) + 1)]
        for rank, (sample, following) in enumerate(pairwise([*ordered, math.inf]), 1):
            if rank == 1 or following > seconds[-1] * PIECE_RATIO:
                seconds.append(max(sample, seconds[-1] + 0.001))
                shares.append(rank / (len(ordered) + 1))
        root = sum(
            math.sqrt((end - start) * (high - low) * (1 - (low + high) / 2))
            for (start, low), (end, high) in pairwise(zip(seconds, shares, strict=True))
        )
        return cls(tuple(seconds), tuple(shares), fmean(ordered), root**2 / 2)

    def share_by(self, age: float) -> float:
        return _interpolated(age, self.seconds, self.shares)

    def age_at(self, share: float) -> float:
        return _interpolated(share, self.shares, self.seconds)

    def worth_waiting(self, age: float, price: float) -> float:
        """How long until a job that was open at `age` has lain finished for `price` seconds, on average.

        Reading at that moment gives the least lag for a number of reads: they bunch where ends are likely.
        """
        start, low = age, self.share_by(age)
        ended, left = 0.0, price * (1 - low)
        for place in range(bisect_right(self.seconds, age), len(self.seconds)):
            width, rise = self.seconds[place] - start, self.shares[place] - low
            if (lag := (ended + rise / 2) * width) >= left:
                return start - age + 2 * left / (ended + math.sqrt(ended**2 + 2 * left * rise / width))
            start, low, ended, left = self.seconds[place], self.shares[place], ended + rise, left - lag
        return start - age + left / ended if ended else math.inf


def _interpolated(x: float, xs: tuple[float, ...], ys: tuple[float, ...]) -> float:
    place = bisect_right(xs, max(x, 0))
    if place == len(xs):
        return ys[-1]
    return ys[place - 1] + (ys[place] - ys[place - 1]) * (max(x, 0) - xs[place - 1]) / (xs[place] - xs[place - 1])


class Outlook(Struct, frozen=True):
    """What the last survey found out about an account's jobs."""

    run_times: Mapping[str, RunTimes] = field(default_factory=dict)  # By model.
    # The account's limit allows each open job one read in this many seconds, and each awaited job one in that many.
    gap_seconds: float = 0
    awaited_gap_seconds: float = 0

    @classmethod
    def of(cls, run_times: Mapping[str, RunTimes], reads_per_second: float, jobs: int, awaited: int) -> Self:
        """The jobs that are `awaited` get more than the others only from what those can spare, and from a reserve."""
        planned = reads_per_second * PLANNED_SHARE
        for_awaited = reads_per_second * AWAITED_SHARE + max(0, planned - (jobs - awaited))
        return cls(run_times, jobs / planned, awaited / for_awaited)


class Samples(Struct):
    """A fair sample of a model's recent run times.

    A burst's slowest jobs end last, so keeping the latest ends would make a model look slow. A new end replaces a
    random old one instead, and less often the more jobs have just ended.
    """

    seconds: list[float] = field(default_factory=list)
    recent_jobs: float = 0

    def add(self, new: Iterable[float], seconds_since_last: float, chance: Random) -> None:
        if self.seconds:
            self.recent_jobs *= math.exp(-seconds_since_last / (MEMORY_RUNS * max(median(self.seconds), 1)))
        for sample in new:
            self.recent_jobs += 1
            if len(self.seconds) < SAMPLES_MAX:
                self.seconds.append(sample)
            elif (place := chance.randrange(max(SAMPLES_MAX, round(self.recent_jobs)))) < SAMPLES_MAX:
                self.seconds[place] = sample
