import pytest

from jobrelay.client import ApiError, calls
from tests.support.relay import DISTANT, without
from tests.support.waiting import eventually

# The first status read of a job with webhooks then comes at its deadline.
NO_EARLY_POLL = {"timing.poll_first_with_webhooks_seconds": 600}


def poll(relay, job):
    return relay.client.send(calls.steer(job.job_id, "poll"))


async def no_tasks_left(relay):
    return not await relay.sql("SELECT FROM tasks")


async def test_before_it_is_sent_a_cancel_costs_nothing(idle_relay):
    relay = idle_relay
    await relay.start(without("submitter"))
    job = await relay.submit()
    assert [(await relay.client.cancel(job.job_id)).state for _ in range(2)] == ["canceled", "canceled"]
    await relay.start(["submitter"])
    await relay.assert_promises([job, await relay.submit()])
    assert len(relay.sim.bills) == 1


@pytest.mark.parametrize("faults", [{}, {"slow_create": 1, "slow_seconds": 1}])
async def test_a_cancel_reaches_the_provider_once_its_job_is_known(relay, faults):
    relay.sim.faults.update(faults | {"fail_next": {"cancel": [503]}})
    job = await relay.submit({"hold": True})
    await eventually(lambda: relay.sim.bills)
    assert (await relay.client.cancel(job.job_id)).cancel_requested

    (job,) = await relay.assert_promises([job])
    assert job.state == relay.sim.predictions[job.provider_job_id].status == "canceled"
    assert [(it.kind, it.state) for it in (await relay.timeline(job)).operations] == [
        ("cancel", "confirmed"),
        ("create", "confirmed"),
    ]


@pytest.mark.parametrize("answer", [200, 409])
async def test_if_the_provider_finished_first_the_job_completes(idle_relay, answer):
    relay = idle_relay
    relay.configure(NO_EARLY_POLL)
    await relay.start()
    relay.sim.faults.cancel_finished_status = answer
    job = await relay.held()
    await relay.sim.finish(webhook=False)
    await relay.client.cancel(job.job_id)
    assert (await relay.ended(job)).state == "completed"
    await relay.assert_promises([job])


async def test_a_cancel_and_the_deadline_during_the_copy_are_only_recorded(relay):
    await relay.run()
    relay.sim.faults.stalled_file = 1
    job = await relay.when(await relay.submit(deadline_seconds=DISTANT), lambda it: it.waiting.on == "files")
    await relay.reach_deadline(job)
    assert (await relay.client.cancel(job.job_id)).finished_at is None
    await eventually(lambda: relay.sql("SELECT FROM jobs WHERE deadline_at < now() - interval '0.5 seconds'"))

    relay.sim.faults.stalled_file = 0
    jobs = await relay.assert_promises([job async for job in relay.client.each(calls.jobs())])
    assert [job.state for job in jobs] == ["completed"] * 2 and relay.calls("cancel") == []


async def test_at_the_deadline_the_job_fails_and_a_hanging_cancel_has_a_time_limit(idle_relay):
    relay = idle_relay
    relay.configure(NO_EARLY_POLL)
    relay.sim.faults.hanging_cancel = 1
    await relay.start(without("submitter"))
    submitter = await relay.start(["submitter"])
    job = await relay.held(deadline_seconds=DISTANT)
    await submitter.stop()
    relay.configure({"timing.call_timeout_seconds": 0.5})  # Only the cancels are made with this limit.
    await relay.start(["submitter"])
    await relay.reach_deadline(job)
    (job,) = await relay.assert_promises([job])
    assert (job.state, job.error.code, len(relay.calls("read"))) == ("failed", "deadline_exceeded", 1)

    await eventually(lambda: len(relay.calls("cancel")) >= 2)
    relay.sim.faults.hanging_cancel = 0
    await eventually(lambda: no_tasks_left(relay))
    assert relay.sim.predictions[job.provider_job_id].status == "canceled"
    assert len(await relay.events()) == 1 and await relay.reviews() == []


async def test_a_slow_start_completes_and_an_endless_one_meets_the_default_deadline(idle_relay):
    relay = idle_relay
    relay.configure({"public_url": None, "timing.poll_first_seconds": None, "providers.replicate.deadline_seconds": 5})
    await relay.start()
    slow, endless = await relay.assert_promises(
        [await relay.submit(it) for it in ({"start_seconds": 2}, {"hold": "starting"})]
    )

    assert slow.state == "completed" and relay.sim.predictions[slow.provider_job_id].reads <= 9
    assert (endless.error.code, endless.provider_status) == ("deadline_exceeded", "starting")
    await eventually(lambda: no_tasks_left(relay))


async def test_the_last_read_saves_a_result_whose_webhook_was_lost(idle_relay):
    relay = idle_relay
    relay.configure(NO_EARLY_POLL)
    await relay.start()
    job = await relay.held(deadline_seconds=DISTANT)
    await relay.sim.finish(webhook=False)
    await relay.reach_deadline(job)
    assert (await relay.ended(job)).state == "completed"


@pytest.mark.parametrize("comes_back", [True, False])
async def test_the_last_read_is_tried_again_for_the_grace_time(idle_relay, comes_back):
    relay = idle_relay
    relay.configure(NO_EARLY_POLL | {"timing.end_grace_seconds": 12 if comes_back else 1})
    await relay.start()
    job = await relay.held(deadline_seconds=DISTANT)
    await relay.sim.finish(webhook=False)
    relay.sim.faults.read_5xx = 1
    await relay.reach_deadline(job)
    if comes_back:
        await eventually(lambda: 503 in [status for *_, status in relay.calls("read")])
        relay.sim.faults.read_5xx = 0
    job = await relay.ended(job)
    assert (job.error and job.error.code, await relay.reviews()) == (None if comes_back else "deadline_exceeded", [])


@pytest.mark.parametrize("by", ["cancel", "deadline"])
@pytest.mark.parametrize("waiting_on", ["create_reply", "lookup", "review"])
async def test_an_uncertain_job_is_ended_and_the_provider_job_that_turns_up_is_canceled(idle_relay, by, waiting_on):
    relay = idle_relay
    relay.configure({"timing.proof_grace_seconds": 1 if waiting_on == "review" else 60, "timing.end_grace_seconds": 1})
    relay.sim.faults.update({"missing_webhook": 1, "list_delay_seconds": 600, "slow_seconds": 600})
    relay.sim.faults.update({"slow_create" if waiting_on == "create_reply" else "lost_create_reply": 1})
    relay.configure({"timing.call_timeout_seconds": 5})
    await relay.start()
    job = await relay.submit({"hold": True}, deadline_seconds=DISTANT if by == "deadline" else None)
    await eventually(lambda: relay.sim.bills)
    await relay.when(job, lambda it: it.waiting.on == waiting_on)
    if waiting_on == "review":
        await relay.restart({"timing.proof_grace_seconds": 60})  # The search is given up after ten of these.
    await (relay.client.cancel(job.job_id) if by == "cancel" else relay.reach_deadline(job))

    job = await relay.ended(job, 15)
    assert (job.state, job.error and job.error.code, job.provider_job_id) == (
        ("canceled", None, None) if by == "cancel" else ("failed", "deadline_exceeded", None)
    )
    (late,) = relay.sim.predictions.values()
    assert (late.status, await relay.reviews()) == ("processing", [])
    await relay.completions()
    assert "runs on" in (await relay.breaches([job], settle_seconds=0))["P1"][0]

    relay.sim.faults.list_delay_seconds = 0
    await eventually(lambda: late.status == "canceled")
    await eventually(lambda: no_tasks_left(relay))
    await relay.assert_promises([job])
    assert (await relay.client.send(calls.jobs(provider_job_id=late.id))).items[0].job_id == job.job_id


async def test_a_cancel_that_the_provider_does_not_answer_ends_the_job_and_is_tried_on(idle_relay):
    relay = idle_relay
    relay.configure({"timing.end_grace_seconds": 0.5})
    await relay.start()
    job = await relay.held()
    relay.sim.faults.outage = 503
    await relay.client.cancel(job.job_id)
    assert (await relay.ended(job, 15)).state == "canceled"
    relay.sim.faults.outage = None
    await eventually(lambda: relay.sim.predictions[job.provider_job_id].status == "canceled")
    await relay.assert_promises([job])


@pytest.mark.parametrize("by", ["cancel", "deadline"])
async def test_a_copy_that_keeps_failing_is_ended(idle_relay, by):
    relay = idle_relay
    relay.configure({"timing.end_grace_seconds": 0.5})
    relay.sim.faults.file_5xx = 1
    await relay.start()
    job = await relay.submit(deadline_seconds=DISTANT if by == "deadline" else None)
    await relay.when(job, lambda it: it.waiting.on == "files" and it.waiting.last_error)
    await (relay.client.cancel(job.job_id) if by == "cancel" else relay.reach_deadline(job))
    job = await relay.ended(job, 20)
    assert (job.error.code if job.error else job.state) == ("canceled" if by == "cancel" else "deadline_exceeded")


async def test_a_deadline_ends_a_job_that_waits_for_an_earlier_one(relay):
    job = await relay.run(after=(await relay.held()).job_id, deadline_seconds=0.5)
    assert (job.error.code, len(relay.sim.bills)) == ("deadline_exceeded", 1)


async def test_a_deadline_ends_an_unsent_job_of_a_paused_account(relay):
    await relay.client.send(calls.steer_provider("replicate", "pause"))
    job = await relay.run(deadline_seconds=0.3)
    assert (job.error.code, relay.sim.calls) == ("deadline_exceeded", [])


@pytest.mark.parametrize("by", ["webhook", "poll"])
async def test_aborted_is_final(relay, by):
    job = await relay.held()
    await relay.sim.finish(status="aborted", webhook=by == "webhook")
    if by == "poll":
        await poll(relay, job)
    (job,) = await relay.assert_promises([job])
    assert (job.state, job.provider_status, (await relay.states(job))[-1]) == ("failed", "aborted", ("failed", by))
    assert await no_tasks_left(relay)


async def test_the_first_end_stands_and_a_conflicting_one_is_reviewed(relay):
    job = await relay.run()
    await relay.sim.send_webhook(job.provider_job_id, "processing", output="50% done")
    await relay.sim.send_webhook(job.provider_job_id, "failed")
    review = await relay.review("conflicting_ends")
    assert await relay.assert_promises([job]) == [job]

    await relay.resolve(review, "dismiss")
    await relay.sim.send_webhook(job.provider_job_id, "failed")
    await relay.run()
    assert await relay.reviews() == []


async def test_a_retry_is_one_new_linked_job(relay):
    job = await relay.held(metadata={"order": 1})
    retry = calls.steer(job.job_id, "retry")
    with pytest.raises(ApiError, match="this one is running"):
        await relay.client.send(retry)
    await relay.sim.finish(status="failed")
    await relay.ended(job)

    first, again = await relay.client.send(retry), await relay.client.send(retry)
    assert (again.job_id, first.retry_of, first.metadata) == (first.job_id, job.job_id, {"order": 1})
    await relay.when(first, lambda it: it.state == "running")
    await relay.sim.finish()
    assert [it.state for it in await relay.all_ended([job, first])] == ["failed", "completed"]
    assert [job_input for _, job_input in relay.sim.bills] == [relay.sim.bills[0][1]] * 2
