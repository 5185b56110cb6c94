"""Collects the timings of single calls."""

from collections.abc import Callable, Iterable
from typing import Any

from bench.tables import Cell, print_table
from bench.timing import Timing, time_each


class Sheet:
    def __init__(self, heading: str) -> None:
        self._heading = heading
        self._rows: list[tuple[Cell, ...]] = []

    def time(self, name: str, size: str, call: Callable[[Any], object], arguments: Iterable[object]) -> Timing:
        timing = time_each(call, arguments)
        self._rows.append((name, size, timing.median, max(timing.ms), len(timing.ms)))
        return timing

    def print(self) -> None:
        # By path, whatever the method.
        rows = sorted(self._rows, key=lambda row: str(row[0]).split(" /")[-1])
        print_table((self._heading, "Input", "Median ms", "Slowest ms", "Runs"), rows)
