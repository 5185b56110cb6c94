"""Creates that get no clear answer: a timeout does not say whether the provider acted."""

import asyncio
import random

import pytest

from jobrelay.client import ApiError, calls
from jobrelay.local.ports import free_port
from tests.support.relay import MODEL, without
from tests.support.waiting import each_at_once, eventually

BLIND = {"missing_webhook": 1, "echo_webhook": False}


async def operation_log(relay, job):
    return [event.detail for event in (await relay.timeline(job)).events if event.kind == "operation"]


@pytest.mark.parametrize(
    "faults",
    [
        {"lost_create_reply": 1, "list_delay_seconds": 600},
        {"lost_create_reply": 1, "list_delay_seconds": 600, "echo_webhook": False},
        {"lost_create_reply": 1, "list_delay_seconds": 600, "read_404": 1, "missing_seconds": 1},
        {"create_5xx_after": 1, "missing_webhook": 1},
        {"lost_create_reply": 1, "missing_webhook": 1, "list_has_input": False},
        {"lost_create_reply": 1, "missing_webhook": 1, "list_has_webhook": True},
    ],
    ids=["webhook", "webhook without echo", "webhook and 404", "lookup", "lookup without input", "lookup with webhook"],
)
async def test_a_lost_reply_is_resolved_with_one_post(idle_relay, faults):
    relay = idle_relay
    relay.configure({"timing.proof_grace_seconds": 30, "timing.poll_first_with_webhooks_seconds": 0.2})
    relay.configure({"timing.missing_grace_seconds": 30})
    relay.sim.faults.update(faults)
    await relay.start()
    jobs = await relay.assert_promises(await relay.submit_many(3))

    assert {job.state for job in jobs} == {"completed"}
    assert len(relay.calls("create")) == 3 and await relay.reviews(resolved=True) == await relay.reviews() == []
    log = await operation_log(relay, jobs[0])
    assert "outcome unknown" in log[1] and "names this job and attempt" in log[2] and "confirmed" in log[3]


async def test_without_proof_a_lost_reply_goes_to_review_with_its_candidate(relay):
    relay.sim.faults.update(BLIND | {"lost_create_reply": 1})
    alice = relay.client_with(await relay.new_key("alice"))
    job = await relay.submit(client=alice)
    review = await relay.review("no_proof")
    (billed,) = relay.sim.predictions

    assert (review.tenant, review.operation.state, review.recommended) == ("alice", "needs_review", "bind")
    assert [candidate.provider_job_id for candidate in review.candidates] == [billed]
    assert (await relay.client.get(job.job_id)).waiting.on == "review"
    tenants_view = [await alice.send(call) for call in (calls.review(review.review_id), calls.timeline(job.job_id))]
    assert billed not in str(tenants_view)
    for client, action, provider_job_id, code in [
        (alice, "bind", billed, "operator_required"),
        (relay.client, "bind", None, "invalid_request"),
        (relay.client, "bind", "nope", "provider_job_not_found"),
        (relay.client, "dismiss", None, "action_not_allowed"),
    ]:
        with pytest.raises(ApiError) as refusal:
            await client.send(calls.resolve(review.review_id, action, "why", provider_job_id))
        assert refusal.value.code == code

    resolved = await relay.resolve(review, "bind", billed)
    assert resolved.resolution.by.startswith("key_") and resolved.resolution.reason == "a test decided"
    assert await relay.resolve(review, "bind", billed) == await relay.client.send(calls.review(review.review_id))
    with pytest.raises(ApiError, match="already resolved"):
        await relay.resolve(review, "resend")
    assert (await relay.assert_promises([job]))[0].state == "completed"


async def test_equal_inputs_are_several_candidates_and_never_bound_twice(idle_relay):
    relay = idle_relay
    await relay.start(without("submitter"))
    submitter = await relay.start(["submitter"])
    relay.sim.faults.update(BLIND | {"lost_create_reply": 1})
    jobs = [await relay.client.submit("replicate", MODEL, {"prompt": "same"}, key=key) for key in "ab"]

    async def both():
        reviews = await relay.reviews()
        return reviews if [it.reason for it in reviews] == ["several_candidates"] * 2 else None

    first, second = await eventually(both)
    await submitter.stop()  # Its next search would replace the second review, once one of the candidates is taken.
    one, other = relay.sim.predictions
    assert {(it.reason, len(it.candidates)) for it in (first, second)} == {("several_candidates", 2)}
    await relay.resolve(first, "bind", one)
    with pytest.raises(ApiError, match="already bound"):
        await relay.resolve(second, "bind", one)
    await relay.resolve(second, "bind", other)
    assert {job.provider_job_id for job in await relay.all_ended(jobs)} == {one, other}


async def test_a_5xx_on_a_quiet_account_is_not_resent_until_a_review_says_so(relay):
    relay.sim.faults.fail_next = {"create": [503]}
    job = await relay.submit()
    review = await relay.review("no_proof")
    assert (review.recommended, review.candidates, len(relay.calls("create"))) == (None, [], 1)

    await relay.resolve(review, "resend")
    (job,) = await relay.assert_promises([job])
    assert (job.state, job.attempt) == ("completed", 2)


@pytest.mark.parametrize("action", ["resend", "fail"])
async def test_a_provider_job_of_a_given_up_attempt_is_recorded_and_canceled(relay, action):
    relay.sim.faults.update({"lost_create_reply": 1, "missing_webhook": 1, "list_delay_seconds": 600})
    job = await relay.submit({"hold": True})
    review = await relay.review("no_proof")
    (late,) = relay.sim.predictions.values()
    relay.sim.faults.update({"lost_create_reply": 0, "missing_webhook": 0})
    await relay.resolve(review, action)
    await relay.when(job, lambda it: it.state != "creating")  # Until the resend leaves, the late job would be taken.

    await relay.sim.send_webhook(late.id)
    await eventually(lambda: late.status == "canceled")
    await relay.sim.finish()
    job = await relay.ended(job)
    assert (job.state, job.error and job.error.code) == (
        ("completed", None) if action == "resend" else ("failed", "failed_by_review")
    )
    assert job.provider_job_id != late.id and len(await relay.completions()) == 1
    assert (await relay.client.send(calls.jobs(provider_job_id=late.id))).items[0].job_id == job.job_id


async def test_a_late_webhook_closes_the_review_by_itself(relay):
    relay.sim.faults.update({"lost_create_reply": 1, "missing_webhook": 1, "list_delay_seconds": 600})
    job = await relay.submit()
    await relay.review("no_proof")
    await relay.sim.send_webhook(*relay.sim.predictions)
    await relay.assert_promises([job])
    assert [(it.resolution.by, it.resolution.action) for it in await relay.reviews(resolved=True)] == [
        ("jobrelay", None)
    ]


async def test_a_lead_with_another_input_is_a_mismatch_and_moves_nothing(relay):
    stranger = await relay.foreign_prediction()
    relay.sim.faults.update(BLIND | {"lost_create_reply": 1, "list_delay_seconds": 600})
    job = await relay.submit()
    await eventually(lambda: len(relay.sim.bills) == 2)
    await relay.sim.send_webhook(stranger, url=relay.sim.predictions[relay.sim.bills[1][0]].webhook)

    review = await relay.review("result_mismatch")
    assert [candidate.provider_job_id for candidate in review.candidates] == [stranger]
    assert (await relay.client.get(job.job_id)).provider_job_id is None


async def test_a_second_provider_job_for_one_attempt_is_a_visible_duplicate(relay):
    job = await relay.held()
    twin = await relay.foreign_prediction(webhook=relay.sim.predictions[job.provider_job_id].webhook)
    review = await relay.review("duplicate")
    assert [candidate.provider_job_id for candidate in review.candidates] == [twin]
    assert (await relay.client.get(job.job_id)).state == "running"


async def test_failing_reads_never_resubmit_and_a_422_is_final(idle_relay):
    relay = idle_relay
    relay.configure({"public_url": None})
    relay.sim.faults.fail_next = {"read": [503, 503, 503]}
    await relay.start()
    job, rejected = await relay.run(), await relay.run({"reject": "size must be 512x512"})

    assert [call[2] for call in relay.calls("read")][:4] == [503, 503, 503, 200] and job.state == "completed"
    assert (rejected.error.code, [call[2] for call in relay.calls("create")]) == ("provider_rejected", [201, 422])
    assert "512x512" in rejected.error.message


@pytest.mark.parametrize("moment", ["during the call", "after acceptance"])
async def test_a_kill_then_the_same_key_gives_the_same_job(idle_relay, moment):
    relay = idle_relay
    relay.configure({"timing.poll_first_with_webhooks_seconds": 0.5})
    relay.sim.faults.update({"slow_create": float(moment == "during the call"), "slow_seconds": 5})
    node = await relay.spawn()

    def submit():
        return relay.client.submit("replicate", MODEL, {"sim": {"hold": True}}, key="k")

    job = await submit()
    await eventually(lambda: relay.sim.bills)
    if moment == "after acceptance":
        await relay.when(job, lambda it: it.provider_job_id)
    node.kill()
    await relay.sim.finish(webhook=False)
    await node.start()

    assert (await submit()).job_id == job.job_id
    assert (await relay.assert_promises([job]))[0].state == "completed"


async def test_a_connection_that_never_opened_is_sent_again(idle_relay):
    relay = idle_relay
    relay.configure({"providers.replicate.base_url": f"http://127.0.0.1:{free_port()}/v1"})
    await relay.start()
    job = await relay.when(await relay.submit(), lambda it: it.waiting.last_error and it.waiting.on == "submit")
    assert "cannot connect" in job.waiting.last_error and job.waiting.next_try_at

    await relay.restart({"providers.replicate.base_url": relay.sim.base_url})
    assert (await relay.assert_promises([job]))[0].attempt == 1


async def test_the_end_comes_before_or_with_the_reply(relay):
    relay.sim.faults.update({"slow_create": 1, "slow_seconds": 1.5})
    jobs = [await relay.submit(script) for script in ({"webhook_before_reply": True}, {"immediate": True})]
    early, at_once = await relay.assert_promises(jobs)
    assert (await relay.states(early))[-1] == ("completed", "webhook")
    assert await relay.states(at_once) == [("creating", "api"), ("completed", "submit")]
    assert relay.calls("read") == []


@pytest.mark.parametrize("count", [200, pytest.param(2000, marks=[pytest.mark.long, pytest.mark.timeout(600)])])
@pytest.mark.faults
async def test_triple_submits_with_lost_replies_and_killed_submitters(idle_relay, count):
    relay, chance = idle_relay, random.Random(4)
    relay.configure({"timing.proof_grace_seconds": 4, "providers.replicate.creates_per_second": 60})
    relay.configure({"timing.call_timeout_seconds": 3})
    relay.sim.faults.update({"lost_create_reply": 0.2, "slow_create": 0.2, "slow_seconds": 0.5})
    apis = [await relay.spawn(without("submitter")), await relay.spawn(["api"])]
    submitters = await asyncio.gather(*(relay.spawn(["submitter"]) for _ in range(2)))
    clients = [relay.client_with(relay.api_key, node.url) for node in apis]

    async def submit_thrice(number):
        same = (
            clients[it % 2].submit("replicate", MODEL, {"n": number}, key=f"k{number}")
            for it in range(number, number + 3)
        )
        (job,) = {job.job_id: job for job in await asyncio.gather(*same)}.values()
        return job

    submitting = asyncio.create_task(each_at_once(submit_thrice, range(count), 30))
    kills = 0
    while kills < 2 or not submitting.done() or await relay.sql("SELECT FROM tasks WHERE kind = 'submit' LIMIT 1"):
        await asyncio.sleep(chance.uniform(0.1, 0.8))
        victim = chance.choice(submitters)
        victim.kill()
        kills += 1
        await victim.start()

    async with relay.later_jobs() as later:
        jobs = await relay.all_ended(await submitting)
    assert kills >= 2 and relay.sim.injected["lost_create_reply"] > count / 10
    assert {job.state for job in await relay.assert_promises(jobs + later)} == {"completed"}
    assert len(relay.sim.bills) == count + len(later)


async def test_a_create_from_before_a_change_of_secret_key_is_a_candidate(idle_relay):
    relay = idle_relay
    relay.sim.faults.update({"lost_create_reply": 1, "missing_webhook": 1, "list_delay_seconds": 600})
    await relay.start()
    await relay.submit()
    await eventually(lambda: relay.sim.bills)
    await relay.restart({"secret_key": "another key for these tests"})
    relay.sim.faults.update({"list_delay_seconds": 0})

    async def has_searched_the_whole_list():
        return any(it.candidates for it in await relay.reviews())

    await eventually(has_searched_the_whole_list)

    review = await relay.review("no_proof")
    assert (review.recommended, [it.provider_job_id for it in review.candidates]) == ("bind", [relay.sim.bills[0][0]])
