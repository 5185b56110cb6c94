"""The demo: local servers, two faulty providers, a careless application, and an audit from outside."""

import asyncio
import os
import shlex
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from jobrelay.cli.demo_exhibits import keep_busy, stage_trouble
from jobrelay.cli.demo_outage import ride_out
from jobrelay.cli.demo_settings import MODEL, settings_text
from jobrelay.cli.explain import print_job
from jobrelay.cli.output import print_table, progress_bar, tell
from jobrelay.client import AsyncClient, Job, calls
from jobrelay.console.login import login_url
from jobrelay.local.ports import free_port
from jobrelay.runtime.loops import until_stopped
from jobrelay.schemas.errors import JobrelayError
from jobrelay.server.dev import Installation, local_installation
from jobrelay.server.process import Process, run_to_end, stop_on_signals
from jobrelay.service.access import Authenticator
from jobrelay.service.logins import LINK_SECONDS, Logins
from jobrelay.sim import audit
from jobrelay.sim.fal import FalSim
from jobrelay.sim.faults import Faults
from jobrelay.sim.replicate import ReplicateSim
from jobrelay.sim.traffic import JOB_SECONDS_MAX, later_jobs

JOBS_AT_ONCE = 200

FAULTS: dict[str, Any] = {
    "lost_create_reply": 0.08,
    "slow_create": 0.05,
    "create_5xx": 0.01,
    "create_5xx_after": 0.03,
    "create_429": 0.02,
    "retry_after_seconds": 0.2,
    "read_5xx": 0.1,
    "duplicate_webhook": 0.3,
    "missing_webhook": 0.2,
    "late_webhook": 0.1,
    "reordered_webhook": 0.2,
    "invalid_webhook": 0.02,
    "truncated_file": 0.1,
    "file_5xx": 0.05,
    "file_lifetime_seconds": 60,
}


def run_demo(count: int, seed: int, keep: bool) -> bool:
    port, sim_port, fal_port = free_port(), free_port(), free_port()
    sim, fal = ReplicateSim(Faults(**FAULTS), seed, sim_port, run_seconds=0.5), FalSim(None, seed, fal_port, 0.5)
    with tempfile.TemporaryDirectory(prefix="jobrelay-demo-") as folder:
        config = Path(folder, "jobrelay.toml")
        config.write_text(settings_text(port, sim_port, fal_port))
        with local_installation(config, Path(folder), port, {}, tell) as installation:
            return run_to_end(_run(installation, sim, fal, count, seed, keep))


async def _run(installation: Installation, sim: ReplicateSim, fal: FalSim, count: int, seed: int, keep: bool) -> bool:
    stop, settings = stop_on_signals(), installation.settings
    async with (
        sim,
        fal,
        Process(settings) as process,
        AsyncClient(settings.api_url, installation.api_key) as client,
    ):
        serving = asyncio.create_task(process.run(installation.listener, stop, installation.write_env_file))
        serving.add_done_callback(lambda _: stop.set())
        showing = asyncio.create_task(_show(process, client, sim, fal, count))
        try:
            if not await until_stopped(showing, stop):
                raise JobrelayError("The demo was stopped before its audit.")
            if keep:
                await until_stopped(_keep_running(installation, process, client, sim, seed), stop)
        finally:
            stop.set()
            await serving
    return showing.result()


async def _keep_running(
    installation: Installation, process: Process, client: AsyncClient, sim: ReplicateSim, seed: int
) -> None:
    settings, database = installation.settings, process.ledger.database
    await stage_trouble(client, sim, f"{settings.api_url}/webhooks/replicate")
    operator = await Authenticator(database).caller(f"Bearer {installation.api_key}")
    link = login_url(settings.api_url, Logins(settings, database).link(operator.key_id))
    tell("\nStill running, with a trickle of jobs, short outages, and some trouble to look into. Ctrl-C stops it.")
    tell(f"The console, by a link that works once within {LINK_SECONDS // 60} minutes:\n  {link}")
    tell(f"Or in another shell:\n  . {shlex.quote(os.fspath(installation.env_file))}\n  jobrelay jobs list")
    await keep_busy(client, sim, seed)


def _input(number: int) -> dict[str, Any]:
    scripts: dict[int, dict[str, Any]] = {
        7: {"status": "failed"},
        13: {"files": 3, "shape": "nested"},
        23: {"shape": "text"},
    }
    return {"prompt": f"lighthouse {number}", "sim": scripts.get(number % 25, {})}


async def _at_rest(client: AsyncClient, job: Job) -> Job:
    """A job that does not end is left for the audit to report."""
    with suppress(TimeoutError):
        return await client.wait(job.job_id, JOB_SECONDS_MAX)
    return await client.get(job.job_id)


async def _show(process: Process, client: AsyncClient, sim: ReplicateSim, fal: FalSim, count: int) -> bool:
    tell(f"Submitting {count} jobs, each twice at once, to a provider that fails on purpose")
    jobs: list[Job] = []
    numbers = iter(range(count))

    async def run_some() -> None:
        for number in numbers:
            twice = (client.submit("replicate", MODEL, _input(number), key=f"demo-{number}") for _ in range(2))
            job, _ = await asyncio.gather(*twice)
            jobs.append(await _at_rest(client, job))
            progress.advance(ended)

    with progress_bar() as progress:
        ended = progress.add_task("Jobs ended", total=count)
        async with later_jobs(client, "replicate", MODEL) as later:
            await asyncio.gather(*(run_some() for _ in range(JOBS_AT_ONCE)))
    jobs += [await _at_rest(client, job) for job in later]

    timelines = [(job, await client.send(calls.timeline(job.job_id))) for job in jobs[:100]]
    print("\nOne job, as `jobrelay jobs show` explains it\n")
    print_job(*max(timelines, key=lambda it: (bool(it[0].output_assets), len(it[1].events), it[1].duplicates_dropped)))
    print("\nFaults injected")
    print_table((), sorted(sim.injected.items()), indent="  ")
    print(f"\nJobs added while a create was uncertain, since only a later job can prove it absent: {len(later)}")

    findings = await audit.from_outside(sim, process.settings.kafka, process.store, jobs)
    sim.faults.update({name: getattr(Faults(), name) for name in FAULTS})
    more_jobs, of_outage = await ride_out(client, {"replicate": sim, "fal": fal})
    findings = sorted([*findings, of_outage, await audit.human_decisions(client, len(jobs) + len(more_jobs))])
    print("\nAudit, from the providers' bills, the completions topic and the store")
    print_table((), [("BROKEN" if it.breaches else "ok", it.promise, it.summary) for it in findings], indent="  ")
    for breach in [breach for finding in findings for breach in finding.breaches][:20]:
        print(f"  {breach}")
    return not any(finding.breaches for finding in findings)
