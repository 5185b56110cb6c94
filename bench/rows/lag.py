"""Without webhooks: how long after the provider's end `run()` returns, against Replicate's SDK polling by itself."""

import asyncio
from collections.abc import Callable
from random import Random
from typing import NamedTuple

from bench.checks import expect
from bench.polled import Caller, Summary, polled_relay, summary
from bench.rig import Rig
from bench.tables import Cell, at_most, print_table

# The SDK's own reads are not limited here either. Its jobs alone need five times Replicate's default.
READS_PER_SECOND = 1000
ROUND_SECONDS = 56


class Work(NamedTuple):
    name: str
    model: str  # A new one for each job, if it has a place for the job's number.
    jobs: int  # In a round.
    longest: float
    run_seconds: Callable[[Random], float]
    is_steady: bool = False


def steady(seconds: float, jobs: int) -> Work:
    name, model = f"{seconds} s ± 15%", f"acme/steady-{seconds}"
    return Work(name, model, jobs, seconds * 1.15, lambda it: seconds * it.uniform(0.85, 1.15), is_steady=True)


WORK = (
    steady(3, 200),
    steady(12, 100),
    steady(45, 64),
    Work("New, 3 to 12 s", "acme/new-{}", 60, 12, lambda it: it.uniform(3, 12)),
    Work("Erratic, 1 to 20 s", "acme/erratic", 60, 20, lambda it: 20 ** it.random()),
)


def run(rig: Rig) -> None:
    ours, theirs = asyncio.run(_measure(rig))
    figures: list[tuple[Cell, ...]] = []
    ratios: list[tuple[Cell, ...]] = []
    for work, our, their in zip(WORK, ours, theirs, strict=True):
        figures += [(work.name, "jobrelay", *our), ("", "The SDK", *their)]
        lag, reads = our.median_lag / their.median_lag, our.reads / their.reads
        verdicts = (at_most(lag, 0.5), at_most(reads, 0.5)) if work.is_steady else (at_most(lag, 1), None)
        ratios.append((work.name, lag, verdicts[0], reads, verdicts[1]))
    print_table(("Run time", "System", "Jobs", "Median lag, s", "Mean", "Worst", "Reads a job"), figures)
    print_table(("Run time", "Median lag, ratio", "Target", "Reads, ratio", "Target"), ratios)


async def _measure(rig: Rig) -> tuple[list[Summary], list[Summary]]:
    """jobrelay learns from a first round. In the second, both sides run the same jobs at the same time."""
    async with polled_relay(rig, READS_PER_SECOND) as (relay, sim):
        with relay.serving():
            ours, theirs = Caller(sim, relay), Caller(sim)
            await ours.run("acme/first", 0)  # This one waits for connections and consumer groups.
            learning = await _round(rig, ours, [work for work in WORK if "{}" not in work.model], seed=1)
            results = await asyncio.gather(_round(rig, ours, list(WORK), 2), _round(rig, theirs, list(WORK), 2))
        expect("Bills", len(sim.bills), 1 + sum(it.jobs for side in (learning, *results) for it in side))
    return results[0], results[1]


async def _round(rig: Rig, caller: Caller, works: list[Work], seed: int) -> list[Summary]:
    runs = []
    for work in works:
        chance, count = Random(seed), rig.options.count(work.jobs, least=10)
        gap = max(0, rig.options.seconds(ROUND_SECONDS) - work.longest) / count
        runs.append(caller.run_all([(n * gap, work.model.format(n), work.run_seconds(chance)) for n in range(count)]))
    return [summary(jobs) for jobs in await asyncio.gather(*runs)]
