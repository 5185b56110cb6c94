"""The geometry of the charts. Positions are percentages, so text keeps its size at any width."""

from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import NamedTuple

from jobrelay.console.templating import amount, duration
from jobrelay.ledger.browsing import Ends
from jobrelay.service.trends import STEPS, Trend

STEP_WIDTH = 100 / STEPS
_TICKS = (6, 22, 38, 54)


class Mark(NamedTuple):
    """A bar from `y` down to `y_end`, or a point at `y` whose line comes from `y_end` in the step before."""

    series: str
    x: float
    y: float
    y_end: float | None


class Tip(NamedTuple):
    """What one step of a chart shows, and the span in which its jobs ended."""

    x: float
    text: str
    since: datetime
    until: datetime


class Chart(NamedTuple):
    bars: list[Mark]
    points: list[Mark]
    levels: list[tuple[float, str]]
    ticks: list[tuple[float, str]]
    tips: list[Tip]
    step_width: float = STEP_WIDTH


def _round_above(value: float, least: float) -> float:
    """Choose the top of an axis: a round number whose half is round too."""
    while least * 10 < value:
        least *= 10
    return next(least * times for times in (2, 4, 6, 10) if least * times >= value)


def _frame(trend: Trend, top: float, label: Callable[[float], str], tip: Callable[[Ends], str]) -> Chart:
    clock = "%H:%M:%S" if trend.step_seconds < 60 else "%H:%M" if trend.step_seconds < 3600 else "%a %H:%M"
    times = [f"{trend.start_of(step):{clock}}" for step in range(STEPS)]
    return Chart(
        bars=[],
        points=[],
        levels=[(100 - 100 * share, label(top * share)) for share in (0, 0.5, 1)],
        ticks=[(step * STEP_WIDTH, times[step]) for step in _TICKS],
        tips=[
            Tip(step * STEP_WIDTH, f"{times[step]} UTC: {tip(it)}", trend.start_of(step), trend.start_of(step + 1))
            for step, it in enumerate(trend.steps)
            if it.total
        ],
    )


def throughput(trend: Trend) -> Chart:
    top = _round_above(max(ends.total for ends in trend.steps), least=1)
    chart = _frame(
        trend, top, "{:,.0f}".format, lambda it: f"{it.completed} completed, {it.failed} failed, {it.canceled} canceled"
    )
    for step, ends in enumerate(trend.steps):
        floor = 100.0
        for series, jobs in (("completed", ends.completed), ("failed", ends.failed), ("canceled", ends.canceled)):
            if jobs:
                chart.bars.append(Mark(series, step * STEP_WIDTH, floor - 100 * jobs / top, floor))
                floor = chart.bars[-1].y
    return chart


def latency(trend: Trend) -> Chart:
    slowest = max(ends.p95_seconds or 0 for ends in trend.steps)
    top = _round_above(slowest, least=3600 if slowest > 7200 else 60 if slowest > 100 else 0.01)
    chart = _frame(
        trend, top, duration, lambda it: f"median {duration(it.median_seconds)}, p95 {duration(it.p95_seconds)}"
    )
    for series in ("p95", "median"):
        before = None
        for step, ends in enumerate(trend.steps):
            seconds = ends.p95_seconds if series == "p95" else ends.median_seconds
            y = None if seconds is None else 100 - 100 * max(seconds, 0) / top
            if y is not None:
                chart.points.append(Mark(series, (step + 0.5) * STEP_WIDTH, y, before))
            before = y
    return chart


def spend(costs: dict[date, Decimal], currency: str) -> Chart:
    top, width = _round_above(float(max(costs.values())), least=0.01), 100 / len(costs)
    levels = [(100 - 100 * share, amount(f"{top * share:.2f}").removesuffix(".00")) for share in (0, 0.5, 1)]
    chart = Chart(bars=[], points=[], levels=levels, ticks=[], tips=[], step_width=width)
    for place, (day, cost) in enumerate(costs.items()):
        x, start = place * width, datetime.combine(day, time(), UTC)
        if (len(costs) - place) % (len(costs) // 4 + 1) == 1:
            chart.ticks.append((x + 0.4 * width, f"{day:%b %d}"))
        if cost:
            chart.bars.append(Mark("cost", x, 100 - 100 * float(cost) / top, 100))
            chart.tips.append(Tip(x, f"{day:%b %d}: {amount(cost, currency)}", start, start + timedelta(days=1)))
    return chart
