"""The prices, budgets, groups and shadows of a run, and the checks that they added up."""

import asyncio
from collections import Counter, defaultdict
from contextlib import suppress
from decimal import Decimal

from jobrelay.client import calls
from jobrelay.kafka.topics import COMPLETIONS, GROUPS
from jobrelay.schemas.events import Completion
from jobrelay.schemas.groups import GroupEnd
from jobrelay.sim.audit import Finding, events_in
from tests.support.relay import MODEL
from tests.support.waiting import eventually

FIXED_MODEL = "acme/fixed"
PER_JOB, PER_SECOND = Decimal("0.25"), Decimal("0.002")
CAPPED_USERS = ("capped-0", "capped-1")
# By a job's number, in every fifty.
CAPPED, SHADOWED, GROUPED = 5, 23, range(20, 40)

SETTINGS = f"""
[providers.replicate.prices]
"{MODEL}" = {{ per_job = {PER_JOB}, per_second = {PER_SECOND} }}
"{FIXED_MODEL}" = {{ per_job = {PER_JOB} }}
[providers.spare.prices]
"{MODEL}" = {{ per_job = {PER_JOB}, per_second = {PER_SECOND} }}
[routes.trial]
shadow_safe = true
targets = [{{ provider = "replicate", model = "{MODEL}" }}]
shadow = {{ provider = "spare", model = "{MODEL}", share = 1, jobs_per_day_max = 1_000_000 }}
"""


def fields_for(number):
    """Where this job runs, and whom it is for."""
    fields = {"provider": "replicate", "model": MODEL, "user": f"user-{number % 7}"}
    if number % 50 == CAPPED:
        fields |= {"model": FIXED_MODEL, "user": CAPPED_USERS[number // 50 % len(CAPPED_USERS)]}
    if number % 50 == SHADOWED:
        fields = {"route": "trial"}
    return fields | ({"group": f"group-{number // 50}"} if number % 50 in GROUPED else {})


def budget_for(job_count):
    """Enough for about half of a capped user's jobs."""
    return PER_JOB * (job_count // 50 // len(CAPPED_USERS) // 2)


def charge(prediction):
    """What the simulated provider asks for one of its jobs, from its own record."""
    seconds = Decimal(repr(prediction.seconds_run)) if prediction.model == MODEL else 0
    return (prediction.status == "succeeded") * PER_JOB + (prediction.status != "failed") * seconds * PER_SECOND


async def check(relay, spare, client, jobs, lost_logs, budget, application, settle_seconds):
    kafka, findings = relay.settings.kafka, []

    def read(stream, shape):
        return asyncio.to_thread(lambda: [event for _, event in events_in(kafka, lost_logs, stream, shape)])

    async def all_hold():
        (report,) = (await client.send(calls.usage(since="2020-01-01"))).items
        in_events = sum(Decimal(it.data.cost.amount) for it in completions if it.data.cost)
        findings[:] = [
            _costs(report, in_events, jobs, len(shadows), relay.sim, spare),
            await _budgets(client, relay.sim, budget, application.refused),
            _groups(jobs, await read(GROUPS, GroupEnd), application.closed_groups),
        ]
        return not any(finding.breaches for finding in findings)

    completions = await read(COMPLETIONS, Completion)
    shadows = [job async for job in client.each(calls.jobs(shadows=True, limit=1000))]
    with suppress(AssertionError):  # The last findings say what is wrong.
        await eventually(all_hold, settle_seconds)
    return findings


def _costs(report, in_events, jobs, shadow_count, sim, spare):
    billed, of_shadows = (sum(map(charge, it.jobs.values())) for it in (sim, spare))
    pairs = {
        "The report's cost, against the providers' bills": (Decimal(report.cost), billed + of_shadows),
        "The report's shadows, against their provider's bills": (Decimal(report.shadow_cost), of_shadows),
        "The events and the late costs, against the bills": (in_events + Decimal(report.late_cost), billed),
        "The report's jobs and shadows, against the list": ((report.jobs, report.shadows), (len(jobs), shadow_count)),
    }
    summary = f"{report.cost} billed: {in_events} in events, {report.late_cost} late, {report.shadow_cost} shadows"
    breaches = [f"{what}: {a}, {b}" for what, (a, b) in pairs.items() if a != b]
    return Finding("P8 costs once", summary, breaches and [*breaches, *_jobs_to_blame(jobs, sim)])


def _jobs_to_blame(jobs, sim):
    for job in jobs:
        billed = charge(sim.jobs[job.provider_job_id]) if job.provider_job_id in sim.jobs else None
        if billed not in (None, Decimal(job.cost.amount) if job.cost else 0):
            yield f"{job.job_id} is {job.state} at a cost of {job.cost}, and was billed {billed}: {job.error}"


async def _budgets(client, sim, budget, refused):
    """The provider knows each job's user by its input, whatever became of the job."""
    billed = defaultdict(Decimal)
    for prediction in sim.jobs.values():
        if prediction.model == FIXED_MODEL:
            billed[fields_for(int(prediction.input["prompt"].split()[1]))["user"]] += charge(prediction)
    breaches = [] if refused else ["No create met its budget."]
    for user in CAPPED_USERS:
        used = Decimal((await client.send(calls.budget(user))).used)
        if not billed[user] == used <= budget:
            breaches.append(f"{user} was billed {billed[user]} and has used {used}, of {budget}")
    summary = f"{', '.join(map(str, billed.values()))} billed of {budget} each, {len(refused)} creates refused"
    return Finding("P8 budgets", summary, breaches)


def _groups(jobs, events, closed):
    ended, announced = defaultdict(Counter), defaultdict(list)
    for job in jobs:
        ended[job.group][job.state] += 1
    for event in events:
        announced[event.subject].append(+Counter(event.data.states))
    breaches = [
        f"{name} ended as {dict(ended[name])}, and was announced as {announced.get(name)}"
        for name in sorted({*closed, *announced})
        if announced.get(name) != [ended[name]]
    ]
    return Finding("P6 groups once", f"{len(closed)} closed groups, {len(events)} events", breaches)
