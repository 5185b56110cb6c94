"""The demo's second part: a group of jobs goes through an outage of one provider, with nobody's help."""

import asyncio
from collections import Counter
from contextlib import suppress
from decimal import Decimal
from typing import Any

from jobrelay.cli.demo_settings import MODEL, PRICES, ROUTE
from jobrelay.cli.output import print_table, tell
from jobrelay.client import AsyncClient, Job, calls
from jobrelay.sim.audit import Finding
from jobrelay.sim.simulator import Simulator
from jobrelay.sim.traffic import JOB_SECONDS_MAX, later_jobs

GROUP = "spring-catalogue"
JOBS = 24
OUTAGE_SECONDS = 2


async def ride_out(client: AsyncClient, sims: dict[str, Simulator[Any]]) -> tuple[list[Job], Finding]:
    """Return every job that this made, and whether the group's jobs were each completed, billed and counted once."""
    tell(f"Submitting a group of {JOBS} jobs by a route, while replicate answers 503 for {OUTAGE_SECONDS} seconds")
    prompts = [f"catalogue page {number}" for number in range(JOBS)]
    async with later_jobs(client, "replicate", MODEL, "after-outage") as later:
        sims["replicate"].faults.outage = 503
        for prompt in prompts:
            await client.submit_to_route(ROUTE, {"prompt": prompt}, key=prompt, group=GROUP)
            await asyncio.sleep(OUTAGE_SECONDS / JOBS)
        sims["replicate"].faults.outage = None
        await client.close_group(GROUP)
        with suppress(TimeoutError):  # The finding reports a job that has not ended.
            await client.wait_for_group(GROUP, JOB_SECONDS_MAX)
    jobs, cost = [job async for job in client.each(calls.jobs(group=GROUP))], (await client.get_group(GROUP)).cost
    bills = [(name, it["prompt"]) for name, sim in sims.items() for _, it in sim.bills if it.get("prompt") in prompts]
    counts, billed = Counter(prompt for _, prompt in bills), sum((PRICES[name] for name, _ in bills), Decimal(0))
    breaches = [f"{job.job_id} is {job.state}" for job in jobs if job.state != "completed"]
    breaches += [f"billed {counts[it]} times: {it}" for it in prompts if counts[it] != 1]
    if cost is None or Decimal(cost.amount) != billed:
        breaches.append(f"the group's cost is {cost and cost.amount}, and its bills come to {billed}")
    await _print_spend(client, jobs)
    summary = f"{len(jobs)} jobs through an outage, {len(bills)} bills, {billed} USD"
    return [*jobs, *later], Finding("P8 counted once", summary, breaches)


async def _print_spend(client: AsyncClient, jobs: list[Job]) -> None:
    served = ", ".join(f"{count} at {name}" for name, count in sorted(Counter(job.provider for job in jobs).items()))
    print(f"\nThe group's jobs ran {served}, and {sum(job.attempt > 1 for job in jobs)} were sent again with proof")
    print("\nSpend, as `jobrelay usage` reports it")
    usage = await client.usage(["account", "model"], since=min(job.created_at for job in jobs).date())
    rows = [(it.account, it.model, it.jobs, f"{it.cost} {usage.currency}") for it in usage.items]
    print_table(("account", "model", "jobs", "cost"), rows, indent="  ")
