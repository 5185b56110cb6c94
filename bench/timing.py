"""Times calls one after another."""

import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple


class Timing(NamedTuple):
    ms: list[float]
    results: list[Any]

    @property
    def median(self) -> float:
        return statistics.median(self.ms)


def time_each(call: Callable[[Any], object], arguments: Iterable[object]) -> Timing:
    timing = Timing([], [])
    for argument in arguments:
        began = time.perf_counter()
        timing.results.append(call(argument))
        timing.ms.append((time.perf_counter() - began) * 1000)
    return timing
