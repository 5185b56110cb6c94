"""A simulated provider of any kind in a test's installation, with the suite's own helpers."""

import asyncio
from contextlib import asynccontextmanager

from aiohttp import web

from jobrelay.client import calls
from jobrelay.conformance.trial import Trial
from jobrelay.sim.server import listening
from tests.support.waiting import eventually

# Polls beside webhooks come only when a test asks for them.
UNHURRIED = {"timing.poll_first_with_webhooks_seconds": 600, "timing.lease_seconds": 10}


async def add_trial(relay, name, sim, **fields):
    await relay.add_account(name, sim, **fields)
    return Trial(sim, name, relay.client, relay.url, 30)


async def run_side_by_side(relay, simulator, *cases):
    """Each case gets an account and a simulator of its own, named after it, in one installation."""
    trials = [await add_trial(relay, case.__name__, simulator(), **getattr(case, "account", {})) for case in cases]
    relay.configure(UNHURRIED)
    await relay.start()
    async with asyncio.TaskGroup() as group:
        for case, trial in zip(cases, trials, strict=True):
            group.create_task(case(relay, trial))
    ended = sorted(job_id for trial in trials for job_id in trial.job_ids)
    assert sorted(event["subject"] for event in await relay.completions(len(ended))) == ended


def with_account(**fields):
    def mark(case):
        case.account = fields
        return case

    return mark


async def logged(relay, trial):
    events = await relay.events("provider-events")
    return [event for event in events if (event["provider"], event["source"]) == (trial.account, "webhook")]


async def adopted(relay, trial):
    async def first():
        return next(iter((await relay.client.send(calls.jobs(provider=trial.account))).items), None)

    job = await eventually(first)
    trial.job_ids.append(job.job_id)
    return job


@asynccontextmanager
async def bystander(body=b"", status=200):
    """Another server on loopback, and the headers of each request that it gets."""
    seen = []

    async def answer(request):
        seen.append(dict(request.headers))
        return web.Response(body=body, status=status)

    async with listening([web.route("*", "/{path:.*}", answer)], 0) as url:
        yield url, seen
