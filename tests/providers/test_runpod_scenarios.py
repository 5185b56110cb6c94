from jobrelay.client import calls
from jobrelay.schemas.views import LiveOutput
from jobrelay.sim.openai import OpenAIBatchSim
from jobrelay.sim.runpod import RunpodSim
from tests.support.accounts import add_trial, run_side_by_side
from tests.support.waiting import eventually


async def s27_a_late_progress_update_changes_nothing(relay, runpod):
    job, _ = await runpod.held({"progress": "Step 9 of 10"})

    async def shows_as_a_log():
        return await relay.client.send(calls.live(job.job_id)) == LiveOutput(logs="Step 9 of 10\n")

    await eventually(shows_as_a_log)
    await runpod.sim.finish()
    job = await runpod.completes(job)
    await runpod.drops_late_webhook(job, "processing")


async def s32_an_empty_success_is_read_and_a_big_image_is_stored(relay, runpod):
    empty = await runpod.completes(await runpod.submit({"shape": "none"}))
    assert (empty.output, runpod.sim.jobs[empty.provider_job_id].reads > 0) == (None, True)
    assert "with no output" in (await relay.timeline(empty)).events[-1].detail
    big = await runpod.completes(await runpod.submit({"shape": "base64", "file_bytes": 15_000_000}))
    assert [(it.content_type, it.size) for it in big.output_assets] == [("image/png", 15_000_000)]


async def a_webhook_with_an_empty_body_brings_the_poll_forward(relay, runpod):
    runpod.faults.empty_webhook = True
    job, _ = await runpod.held()
    await runpod.sim.finish()
    await runpod.completes(job)


async def a_cancel_that_wrongly_says_canceled_costs_no_result(relay, runpod):
    runpod.faults.update({"finish_before_cancel": True, "cancel_always_says_canceled": True, "missing_webhook": 1})
    job, provider_job_id = await runpod.held()
    await relay.client.cancel(job.job_id)
    await runpod.completes(job)
    assert runpod.sim.jobs[provider_job_id].cancels == 1


async def test_what_went_wrong_with_runpod_elsewhere(idle_relay):
    await run_side_by_side(
        idle_relay,
        RunpodSim,
        s27_a_late_progress_update_changes_nothing,
        s32_an_empty_success_is_read_and_a_big_image_is_stored,
        a_webhook_with_an_empty_body_brings_the_poll_forward,
        a_cancel_that_wrongly_says_canceled_costs_no_result,
    )


async def test_a_job_that_expired_while_we_were_down_ends_at_the_restart(idle_relay):
    relay = idle_relay
    runpod, openai = await add_trial(relay, "runpod", RunpodSim()), await add_trial(relay, "openai", OpenAIBatchSim())
    relay.configure({"timing.poll_first_with_webhooks_seconds": 0.1})
    await relay.start(["api", "submitter"])
    (forgotten, at_runpod), (expired, at_openai) = await runpod.held(), await openai.held()
    await relay.stop_all()
    runpod.sim.expire(at_runpod)
    await openai.sim.finish(at_openai, "expired", webhook=False)

    await relay.start()
    assert "expired" in (await runpod.fails(forgotten, "output_expired")).error.message
    assert "expired" in (await openai.fails(expired, "provider_failed")).error.message
