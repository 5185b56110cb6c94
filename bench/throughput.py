"""Standard jobs a second at full load, and each process's CPU time for a job."""

import statistics
import time

from bench.standard_job import LAYOUTS, Load, cpu_seconds, installation

WARM_UP_JOBS = 3000
JOBS = 3000
IN_FLIGHT = 1000
RUNS = 3


async def run(cluster):
    for count, layout in LAYOUTS.items():
        async with installation(cluster) as relay, Load(relay) as load:
            nodes = [await relay.spawn(roles) for roles in layout]
            await load.closed_loop(WARM_UP_JOBS, IN_FLIGHT)
            runs = [await measure(cluster, nodes, load) for _ in range(RUNS)]
            await load.check()
        median = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
        rates = ", ".join(f"{run['rate']:.0f}" for run in runs)
        rate = median.pop("rate")
        costs = ", ".join(f"{name} {cost:.2f}" for name, cost in median.items())
        print(
            f"Standard jobs a second, processes={count}: {rate:.0f} (runs: {rates}). CPU ms a job: {costs}", flush=True
        )


async def measure(cluster, nodes, load):
    def spent():
        return {
            "jobrelay": sum(cpu_seconds(node.child.pid) for node in nodes),
            "PostgreSQL": cpu_seconds(cluster.postgres.pid),
            "Kafka": cpu_seconds(cluster.kafka.pid),
            "load and provider": time.process_time(),
        }

    before, started = spent(), time.perf_counter()
    await load.closed_loop(JOBS, IN_FLIGHT)
    rate = JOBS / (time.perf_counter() - started)
    return {"rate": rate} | {name: (now - before[name]) / JOBS * 1000 for name, now in spent().items()}
