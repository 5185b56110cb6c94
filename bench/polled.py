"""A jobrelay without `public_url`, in front of the simulated Replicate, and jobs timed through Replicate's own SDK."""

import asyncio
import secrets
import statistics
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from typing import NamedTuple

import httpx
import replicate

from bench.checks import Failed
from bench.rig import Rig
from bench.standard_job import open_setting
from bench.systems.relay import Relay
from jobrelay.sim.faults import Faults
from jobrelay.sim.replicate import ReplicateSim


class Timed(NamedTuple):
    lag: float  # From the provider's end to the return of `run()`.
    reads: int


class Summary(NamedTuple):
    jobs: int
    median_lag: float
    mean_lag: float
    worst_lag: float
    reads: float


def summary(jobs: list[Timed]) -> Summary:
    lags = [job.lag for job in jobs]
    reads = statistics.fmean(job.reads for job in jobs)
    return Summary(len(jobs), statistics.median(lags), statistics.fmean(lags), max(lags), reads)


@asynccontextmanager
async def polled_relay(rig: Rig, reads_per_second: float) -> AsyncIterator[tuple[Relay, ReplicateSim]]:
    async with ReplicateSim(Faults(), 0) as sim:
        with open_setting(rig) as setting:
            relay = Relay(setting)
            account = {"api_key": sim.api_key, "base_url": sim.base_url, "reads_per_second": str(reads_per_second)}
            relay.variables |= {f"JOBRELAY_PROVIDERS__REPLICATE__{name.upper()}": it for name, it in account.items()}
            del relay.variables["JOBRELAY_PUBLIC_URL"]
            yield relay, sim


class Caller:
    """With a `relay`, the SDK calls its facade. Without, it polls the provider, which holds no create open."""

    def __init__(self, sim: ReplicateSim, relay: Relay | None = None) -> None:
        self._key, self._url = (relay.api_key, f"{relay.url}/replicate") if relay else (sim.api_key, sim.url)
        self._sim = sim
        self._holds_create = relay is not None

    async def run(self, model: str, seconds: float) -> Timed:
        prompt = secrets.token_hex(8)
        job_input = {"prompt": prompt, "sim": {"run_seconds": seconds}}
        # Each job has its own pool, since httpx slows down in a large one. No call here uses TLS.
        async with httpx.AsyncHTTPTransport(verify=False) as transport:
            client = replicate.Client(self._key, base_url=self._url, transport=transport)
            output = await client.async_run(model, job_input, wait=self._holds_create, use_file_output=False)
            returned_at = datetime.now(UTC)
        job = next(it for it in reversed(self._sim.jobs.values()) if it.input["prompt"] == prompt)
        if not (output and job.completed_at):
            raise Failed(f"run() of {model} returned {output!r} while its prediction was {job.status}")
        return Timed((returned_at - job.completed_at).total_seconds(), job.reads)

    async def run_all(self, plans: list[tuple[float, str, float]]) -> list[Timed]:
        """Each plan is a delay, a model and a run time."""

        async def later(delay: float, model: str, seconds: float) -> Timed:
            await asyncio.sleep(delay)
            return await self.run(model, seconds)

        return await asyncio.gather(*(later(*plan) for plan in plans))
