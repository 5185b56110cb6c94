"""100,000 open jobs that are really polled, and a caller who waits for a quick job meanwhile."""

import asyncio
import gc
import time
from collections import Counter
from contextlib import closing
from dataclasses import replace

import psutil

from bench.api import Api, job_request, new_key
from bench.checks import expect
from bench.cloning import Copies, fill, scattered_name
from bench.polled import Caller, polled_relay, summary
from bench.processes import MEGABYTE, CpuMeter
from bench.rig import Rig
from bench.systems.relay import Relay
from bench.tables import Cell, print_table
from jobrelay.lifecycle.run_times import PLANNED_SHARE
from jobrelay.sim.replicate import ReplicateSim

OPEN = 100_000
READS_PER_SECOND = 1000
RUN_SECONDS = 10
QUICK_JOBS = 20
QUICK_SECONDS = 2


def run(rig: Rig) -> None:
    count = rig.options.count(OPEN, least=1000)
    print_table(
        ("Polls are due", "Reads a second", "Most in one", "Limit", "CPU ms a read", "MB", "Awaited job's lag, s"),
        asyncio.run(_measure(rig, count, READS_PER_SECOND * count // OPEN)),
    )


async def _measure(rig: Rig, count: int, limit: int) -> list[tuple[Cell, ...]]:
    rows: list[tuple[Cell, ...]] = []
    async with polled_relay(rig, limit) as (relay, sim):
        await _grow(relay, sim, count)
        with relay.serving() as serving:
            caller = Caller(sim, relay)
            await caller.run("acme/first", 0)  # This one waits for connections and consumer groups.
            for name, spread in (("As planned", count / limit / PLANNED_SHARE), ("All at once", 0)):
                due = "UPDATE tasks SET due_at = clock_timestamp() + random() * make_interval(secs => %s)"
                await asyncio.to_thread(relay.sql, f"{due} WHERE kind = 'poll' AND lease_id IS NULL", spread)
                await caller.run("acme/first", 1)  # The poller wakes, and catches up with the time that this took.
                rate, most, cpu_ms, lag = await _watch(rig, sim, caller, serving.pids | rig.pids, len(rows))
                rows.append((name, rate, most, limit, cpu_ms, _most_megabytes(serving.pids), lag))
        open_jobs, failing = relay.sql("SELECT count(*), count(last_error) FROM tasks WHERE kind = 'poll'")[0]
        expect("Open jobs, and those whose last read failed", (open_jobs, failing), (count + 1, 0))
    return rows


async def _grow(relay: Relay, sim: ReplicateSim, count: int) -> None:
    """Copy one running job, in the ledger and at the provider. All have run for an hour."""
    with relay.serving() as serving, closing(Api(serving.target)) as api:
        job = await asyncio.to_thread(
            lambda: api.once_in(api.submit(job_request(new_key(), sim={"hold": True})), "running")
        )
    relay.sql("UPDATE operations SET sent_at = sent_at - interval '1 hour'")
    relay.sql("UPDATE tasks SET lease_id = NULL")
    fill(relay, [Copies(job, range(count))])
    original = sim.jobs[job["provider_job_id"]]
    sim.jobs.update({name: replace(original, id=name) for name in map(scattered_name, range(count))})
    gc.freeze()  # A collection among these would hold up the provider's answers.


async def _watch(
    rig: Rig, sim: ReplicateSim, caller: Caller, pids: dict[str, int], round_number: int
) -> tuple[float, int, float, float]:
    """Each quick job is of a new model, which is the worst case."""
    gap = rig.options.seconds(RUN_SECONDS) / QUICK_JOBS
    plans = [(n * gap, f"acme/new-{round_number}-{n}", QUICK_SECONDS + n / QUICK_JOBS) for n in range(QUICK_JOBS)]
    meter, began, calls_before = CpuMeter(pids), time.monotonic(), len(sim.calls)
    quick = summary(await caller.run_all(plans))
    reads = [call[0] for call in sim.calls[calls_before:] if call[1] == "read"]
    cpu_ms = sum(meter.spent(per=len(reads) / 1000).values())
    return len(reads) / (time.monotonic() - began), max(Counter(map(int, reads)).values()), cpu_ms, quick.median_lag


def _most_megabytes(pids: dict[str, int]) -> int:
    parents = [psutil.Process(pid) for pid in pids.values()]
    return max(it.memory_info().rss for parent in parents for it in (parent, *parent.children())) // MEGABYTE
