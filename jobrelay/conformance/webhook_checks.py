"""Checks of webhooks that are forged, repeated, out of order or lost."""

from typing import get_args

from jobrelay.conformance.trial import Trial, expect, require
from jobrelay.sim.sender import Forgery

NO_WEBHOOKS = "the provider sends no webhooks"
DEADLINE_SECONDS = 2


async def signatures(trial: Trial) -> None:
    require(trial.traits.signs_webhooks, "the provider signs no webhooks")
    job, provider_job_id = await trial.held()
    for forgery in get_args(Forgery):
        answer = await trial.sim.send_webhook(provider_job_id, "failed", forgery=forgery)
        expect(f"The answer to a forged webhook ({forgery})", answer, 401)
    await trial.sim.finish(provider_job_id)
    await trial.completes(job)


async def unsigned_webhooks(trial: Trial) -> None:
    """Only the job's secret URL accepts an unsigned webhook, and a status read overrules its body."""
    require(trial.traits.has_webhooks, NO_WEBHOOKS)
    require(not trial.traits.signs_webhooks, "the provider signs its webhooks")
    job, provider_job_id = await trial.held()
    for url in (trial.bare_url, f"{trial.bare_url}/{job.job_id}.1.guessed"):
        expect(f"The answer at {url}", await trial.sim.send_webhook(provider_job_id, "failed", url), 401)
    if trial.traits.can_read:
        at_provider = trial.sim.jobs[provider_job_id]
        reads = at_provider.reads
        await trial.sim.send_webhook(provider_job_id, "failed")
        await trial.until(job, "a status read", lambda it: at_provider.reads > reads or it.finished_at)
    await trial.sim.finish(provider_job_id)
    await trial.completes(job)


async def duplicates(trial: Trial) -> None:
    require(trial.traits.has_webhooks, NO_WEBHOOKS)
    trial.faults.duplicate_webhook, trial.faults.repeat_terminal_webhook = 1, True
    job = await trial.completes(await trial.submit())
    await trial.drops_late_webhook(job, "succeeded")
    expect("Downloads", len(trial.call_times("download")), 0 if trial.traits.inline_files else len(job.output_assets))
    expect("Answers to the webhooks", {answer for _, _, answer in trial.sim.deliveries}, {200})


async def reordering(trial: Trial) -> None:
    """The end comes before the create's reply, and any progress after the end."""
    require(trial.traits.has_webhooks, NO_WEBHOOKS)
    job = await trial.completes(await trial.submit({"webhook_before_reply": True}))
    if trial.traits.progress_webhooks:
        await trial.drops_late_webhook(job, "processing")


async def lost_webhooks(trial: Trial) -> None:
    """A poll ends the job, or the deadline where the provider has no status call."""
    require(trial.traits.has_webhooks, NO_WEBHOOKS)
    trial.faults.missing_webhook = 1
    if trial.traits.can_read:
        await trial.completes(await trial.submit(), polling=True)
    else:
        await trial.fails(await trial.submit(deadline_seconds=DEADLINE_SECONDS), "deadline_exceeded")
    expect("Webhooks delivered", trial.sim.deliveries, [])
