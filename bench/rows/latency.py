"""From the webhook that ends a job to its completion in a subscriber's hands, at steady rates."""

import statistics
from typing import NamedTuple

from bench.profiles import profiled
from bench.rig import Rig
from bench.standard_job import Trial, checked_trial
from bench.systems.dbos import DBOS
from bench.systems.relay import JOBRELAY
from bench.systems.restate import RESTATE
from bench.tables import at_most, print_table

QUIET, BUSY = 20, 100
# At the higher rate DBOS would need most of two cores or more, so its figure would be the length of a queue.
RATES = {JOBRELAY: (QUIET, BUSY), RESTATE: (QUIET, BUSY), DBOS: (QUIET,)}
RUN_SECONDS = 8
SETTLE_SECONDS = 2


class Latency(NamedTuple):
    median: float
    p99: float
    jobs: int


def run(rig: Rig) -> None:
    results: dict[tuple[str, int], Latency] = {}
    for system, rates in RATES.items():
        if rig.options.wants(system.name):
            with checked_trial(rig, system) as trial:
                trial.warm_up()
                results |= {(system.name, rate): _measure(trial, rate) for rate in rates}
    by_rate = sorted(results.items(), key=lambda result: result[0][1])
    print_table(("System", "Jobs a second", "Median ms", "p99 ms", "Jobs"), [(*key, *it) for key, it in by_rate])
    _print_ratios(results)


def _measure(trial: Trial, rate: int) -> Latency:
    """Each figure is the median of the repeats' own."""
    options, driver = trial.setting.rig.options, trial.setting.driver
    driver.jobs(options.seconds(SETTLE_SECONDS), rate=rate)
    with profiled(options.profile, f"latency {rate}", trial.pids):
        runs = [driver.jobs(options.seconds(RUN_SECONDS), rate=rate).latency_ms for _ in range(options.repeats)]
    cuts = [statistics.quantiles(latencies, n=100, method="inclusive") for latencies in runs]
    median, p99 = (statistics.median(it[percent - 1] for it in cuts) for percent in (50, 99))
    return Latency(median, p99, sum(map(len, runs)))


def _print_ratios(results: dict[tuple[str, int], Latency]) -> None:
    rows = []
    peers = [(it.median, name) for (name, rate), it in results.items() if rate == QUIET and name != JOBRELAY.name]
    if peers and (ours := results.get((JOBRELAY.name, QUIET))):
        best, name = min(peers)
        rows.append((f"Median at {QUIET} a second, against {name}", ours.median / best, 1.5))
    if (ours := results.get((JOBRELAY.name, BUSY))) and (theirs := results.get((RESTATE.name, BUSY))):
        rows.append((f"p99 at {BUSY} a second, against {RESTATE.name}", ours.p99 / theirs.p99, 1))
    print_table(("Comparison", "Ratio", "Target"), [(what, ratio, at_most(ratio, most)) for what, ratio, most in rows])
