"""From the provider's terminal webhook to the completion in a subscriber's hands, at steady rates."""

import asyncio
import random
import statistics
import time

from bench.standard_job import Load, installation

RATES = (20, 100)
SECONDS = 12


async def run(cluster):
    async with installation(cluster) as relay, Load(relay) as load:
        await relay.spawn()
        await load.closed_loop(1500, 200)
        for rate in RATES:
            await asyncio.sleep(2)
            ids = await arrivals(load, rate)
            sent_at = {
                it["id"]: it["terminal_webhook_at"]
                for it in (await relay.http.get(f"{relay.sim.url}/_sim/report")).json()["bills"]
            }
            cuts = statistics.quantiles([(load.read_at[it] - sent_at[it]) * 1000 for it in ids], n=100)
            print(
                f"Webhook to completion at {rate} jobs a second: median {cuts[49]:.0f} ms, p99 {cuts[98]:.0f} ms",
                flush=True,
            )
        await load.check()


async def arrivals(load, rate):
    """Poisson arrivals, which do not wait for earlier jobs."""
    chance, due_at, jobs = random.Random(0), time.monotonic(), []
    for _ in range(rate * SECONDS):
        due_at += chance.expovariate(rate)
        await asyncio.sleep(max(0, due_at - time.monotonic()))
        jobs.append(asyncio.create_task(load.one_job()))
    return await asyncio.gather(*jobs)
