"""Checks of creates, reads, cancels and files."""

import msgspec

from jobrelay.client import calls
from jobrelay.conformance.trial import NO_FILES, Trial, expect, require
from jobrelay.schemas.views import Job
from jobrelay.sim.faults import HANG_UP

RETRY_AFTER_SECONDS = 1
UNKNOWN_STATUS = "daydreaming"


async def plain_job(trial: Trial) -> None:
    job = await trial.completes(await trial.submit(None if trial.traits.one_file else {"files": 2}))
    output = msgspec.json.encode(job.output).decode()
    expect("Files", len(job.output_assets), 0 if trial.traits.no_files else 1 if trial.traits.one_file else 2)
    expect("Files with no link in the output", [it.url for it in job.output_assets if it.url not in output], [])
    expect("The output has a link of the provider's", f"{trial.sim.url}/" in output, False)


async def failed_job(trial: Trial) -> None:
    await trial.fails(await trial.submit({"status": "failed"}), "provider_failed")
    expect("Bills", len(trial.sim.bills), 1)


async def refused_request(trial: Trial) -> None:
    job = await trial.fails(await trial.submit({"reject": "503x429 is no size"}), "provider_rejected")
    expect("The error has the provider's reason", bool(job.error and "503x429" in job.error.message), True)
    expect("Creates and bills", (len(trial.call_times("create")), len(trial.sim.bills)), (1, 0))


async def refused_account(trial: Trial) -> None:
    trial.faults.account_status = 402
    job = await trial.until(
        await trial.submit(),
        "the account to be held",
        lambda it: not it.waiting or it.waiting.on in ("provider_account", "review"),
    )
    expect("What the job waits on", job.waiting and job.waiting.on, "provider_account")
    trial.faults.account_status = None
    await trial.completes(job)


async def throttled_create(trial: Trial) -> None:
    trial.faults.fail_next = {"create": [429]}
    trial.faults.retry_after_seconds, trial.faults.retry_after_header = RETRY_AFTER_SECONDS, True
    await trial.completes(await trial.submit())
    refused, accepted = trial.call_times("create")
    expect("The wait that the 429 asked for was kept", accepted - refused >= RETRY_AFTER_SECONDS * 0.95, True)


async def failing_reads(trial: Trial) -> None:
    require(trial.traits.can_read, "the provider has no status call")
    trial.faults.missing_webhook, trial.faults.fail_next = 1, {"read": [429, 503]}
    await trial.completes(await trial.submit(), polling=True)
    expect("Failures that no read met", trial.faults.fail_next.get("read", []), [])


async def lost_create(trial: Trial) -> None:
    require("webhook" in trial.traits.lost_create_found_by, "no webhook leads to a lost create")
    trial.faults.fail_next = {"create": [HANG_UP]}
    await trial.completes(await trial.submit())


async def lost_create_in_silence(trial: Trial) -> None:
    """A create loses its reply and its webhooks. The job must be bound by proof, or wait in review."""
    trial.faults.missing_webhook, trial.faults.fail_next = 1, {"create": [HANG_UP]}
    job = await trial.until(
        await trial.submit(),
        "proof or a review",
        lambda it: it.provider_job_id or not it.waiting or it.waiting.on == "review",
    )
    expect("Bills", len(trial.sim.bills), 1)
    [provider_job_id], found_by = trial.sim.jobs, trial.traits.lost_create_found_by
    if job.provider_job_id is None:
        review = await trial.open_review(job)
        expect("The open review", review and review.reason, "no_proof")
        expect("The provider's list has proof, which was not used", "reference" in found_by, False)
        if review and "input" in found_by:
            expect("Candidates", [it.provider_job_id for it in review.candidates or ()], [provider_job_id])
        if not trial.traits.reads_by_id:
            return  # A review cannot bind a job that cannot be read by its id.
        if review and trial.traits.can_read:
            await trial.client.send(calls.resolve(review.review_id, "bind", "it is billed", provider_job_id))
    if not trial.traits.can_read:
        await trial.sim.finish(provider_job_id)
        await trial.sim.send_webhook(provider_job_id)
    await trial.completes(job, polling=trial.traits.can_read)


async def cancel(trial: Trial) -> None:
    require(trial.traits.can_cancel, "the provider has no cancel call")
    # Where a late cancel deletes the result, only a job that has not started is safe to cancel.
    job, provider_job_id = await trial.held({"hold": "starting"} if trial.traits.cancel_deletes else None)
    await trial.client.cancel(job.job_id)
    expect("The job's end", (await trial.ended(job)).state, "canceled")
    expect("Its end at the provider", trial.sim.jobs[provider_job_id].status, "canceled")


async def cancel_races(trial: Trial) -> None:
    """A result is kept if its job ends as the cancel arrives, or has already ended without a webhook."""
    trial.faults.finish_before_cancel = True
    for has_ended in (False, True):
        job, provider_job_id = await trial.held()
        await trial.sim.start(provider_job_id)
        if has_ended:
            await trial.sim.finish(provider_job_id, webhook=False)
        await _cancel_and_await_answer(trial, job)
        await trial.sim.finish(provider_job_id)
        if trial.traits.has_webhooks:
            await trial.sim.send_webhook(provider_job_id)
        await trial.completes(job)


async def _cancel_and_await_answer(trial: Trial, job: Job) -> None:
    async def is_answered() -> bool:
        operations = (await trial.timeline(job)).operations
        return not any(it.kind == "cancel" and it.state in ("pending", "sent") for it in operations)

    await trial.client.cancel(job.job_id)
    await trial.eventually(job, "the cancel to be answered", is_answered)


async def expired_files(trial: Trial) -> None:
    require(not trial.traits.no_files, NO_FILES)
    require(trial.traits.can_read or not trial.traits.inline_files, "its files come only inside its webhooks")
    job, provider_job_id = await trial.held()
    await trial.sim.finish(provider_job_id, webhook=False)
    trial.sim.expire(provider_job_id)
    if not trial.traits.can_read:
        await trial.sim.send_webhook(provider_job_id)
    job = await trial.fails(job, "output_expired", polling=trial.traits.can_read)
    expect("Files and bills", (job.output_assets, len(trial.sim.bills)), ([], 1))


async def unknown_statuses_and_fields(trial: Trial) -> None:
    job, provider_job_id = await trial.held({"extra": {"added_next_year": {"values": [1, None, "x"]}}})
    if trial.traits.names_statuses:
        await trial.sim.finish(provider_job_id, UNKNOWN_STATUS)
        job = await trial.until(
            job, "the unknown status to be kept", lambda it: it.provider_status == UNKNOWN_STATUS or it.finished_at
        )
        expect("The job's end at an unknown status", job.finished_at and job.state, None)
    await trial.sim.finish(provider_job_id)
    await trial.completes(job)
