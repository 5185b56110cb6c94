"""Plain tables, and ratios beside their targets."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

Cell = str | float | None


@dataclass
class Runs:
    """One system's repeats: a rate for each, and what it cost in CPU time or memory."""

    rates: list[float] = field(default_factory=list)
    costs: list[dict[str, float]] = field(default_factory=list)

    def add(self, rate: float, costs: dict[str, float]) -> None:
        self.rates.append(rate)
        self.costs.append(costs)

    @property
    def rate(self) -> float:
        return statistics.median(self.rates)

    @property
    def cost(self) -> dict[str, float]:
        return {name: statistics.median(costs[name] for costs in self.costs) for name in self.costs[0]}


def figure(cell: Cell) -> str:
    if cell is None or isinstance(cell, str):
        return cell or ""
    return f"{cell:,.{0 if isinstance(cell, int) or cell >= 100 else 1 if cell >= 10 else 2}f}"


def print_table(head: Sequence[str], rows: Sequence[Sequence[Cell]]) -> None:
    if not rows:
        return
    lines = [list(head), *([figure(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    numeric = [any(isinstance(cell, int | float) for cell in column) for column in zip(*rows, strict=True)]
    print()
    for line in (lines[0], ["-" * width for width in widths], *lines[1:]):
        cells = zip(line, widths, numeric, strict=True)
        print("  ".join(cell.rjust(width) if right else cell.ljust(width) for cell, width, right in cells).rstrip())


def at_least(value: float, target: float) -> str:
    return f"at least {target:g}: {'met' if value >= target else 'MISSED'}"


def at_most(value: float, target: float) -> str:
    return f"at most {target:g}: {'met' if value <= target else 'MISSED'}"


def print_rates(unit: str, results: Mapping[str, Runs]) -> None:
    rows = [(name, runs.rate, "  ".join(map(figure, runs.rates))) for name, runs in results.items()]
    print_table(("System", unit, "Runs"), rows)


def print_costs(unit: str, results: Mapping[str, Runs]) -> None:
    rows: list[tuple[Cell, ...]] = []
    for name, runs in results.items():
        rows += [(name, "all", sum(runs.cost.values())), *(("", *pair) for pair in runs.cost.items())]
    print_table(("System", "Process", unit), rows)


def print_memory(results: Mapping[str, Runs]) -> None:
    rows = [(name, *runs.cost.values()) for name, runs in results.items()]
    print_table(("System", "Peak MB, first half", "Peak MB, whole run"), rows)


def print_ratios(results: Mapping[str, Runs], targets: Mapping[tuple[str, str], float | None]) -> None:
    """`targets` has the least ratio wanted of each pair. A pair of which one did not run is left out."""
    rows = []
    for (ours, theirs), target in targets.items():
        if ours in results and theirs in results:
            ratio = results[ours].rate / results[theirs].rate
            rows.append((f"{ours} against {theirs}", ratio, target and at_least(ratio, target)))
    print_table(("Comparison", "Ratio", "Target"), rows)
