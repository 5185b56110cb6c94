"""A provider that fails for a while costs no job, no second bill and no human decision."""

import asyncio

import pytest

from jobrelay.client import calls
from jobrelay.ledger.signals import task_topic
from jobrelay.net.tokens import WebhookTokens
from jobrelay.sim.openai import OpenAIBatchSim, OpenAISim
from jobrelay.sim.replicate import ReplicateSim
from jobrelay.sim.runpod import RunpodSim
from jobrelay.sim.runway import RunwaySim
from tests.support.relay import MODEL, QUICK, SECRET_KEY, without
from tests.support.waiting import eventually

BLIND = {"missing_webhook": 1, "echo_webhook": False}
OUTAGES = {
    "every route": ({"outage": 503}, {"outage": None}),
    "creates only": ({"create_5xx": 1}, {"create_5xx": 0}),
    "creates that land": ({"create_5xx_after": 1}, {"create_5xx_after": 0}),
    "a gateway's page": ({"gateway_403": "html"}, {"gateway_403": None}),
    "a gateway's text": ({"gateway_403": "text"}, {"gateway_403": None}),
}


async def account(relay, name="replicate"):
    return next(it for it in (await relay.client.send(calls.providers())).items if it.provider == name)


async def until_held(relay, name="replicate"):
    async def is_held():
        return (await account(relay, name)).status == "held"

    await eventually(is_held)


async def lookups(relay, job, count):
    """Wait for this many more lookups of the job, which are hurried along."""
    query = "SELECT tries FROM tasks WHERE job_id = %s AND kind = 'lookup'"
    [(before,)] = await relay.sql(query, job.job_id)

    async def are_done():
        hurry = "UPDATE tasks SET due_at = now() WHERE job_id = %s AND kind = 'lookup' AND lease_id IS NULL"
        await relay.sql(hurry, job.job_id)
        relay.nodes[0].process.ledger.signals.emit(task_topic("lookup", job.provider))
        [(tries,)] = await relay.sql(query, job.job_id)
        return tries >= before + count

    await eventually(are_done)


async def uncertain(relay, job):
    return await relay.when(job, lambda it: it.waiting.on in ("lookup", "review"))


async def later_job(relay):
    """A job that is sent after the last moment at which an earlier create could land."""
    await asyncio.sleep(relay.settings.timing.settle_seconds + 0.1)
    return await relay.when(await relay.submit(), lambda it: it.provider_job_id)


async def ride_out(relay, outage, seconds):
    begin, end = OUTAGES[outage]
    await relay.start()
    await relay.start(["submitter"])
    relay.sim.faults.update(begin)
    lasting = asyncio.create_task(asyncio.sleep(seconds))
    jobs = await relay.submit_many(200)
    await until_held(relay)
    await lasting
    relay.sim.faults.update(end)

    jobs = await relay.assert_promises(await relay.all_ended(jobs, 300))
    assert ({job.state for job in jobs}, len(relay.sim.bills)) == ({"completed"}, 200)
    assert await relay.reviews() == await relay.reviews(resolved=True) == []
    assert (await account(relay)).status == "active"
    return jobs


@pytest.mark.parametrize("outage", OUTAGES)
async def test_200_jobs_ride_out_an_outage(idle_relay, outage):
    idle_relay.configure({"timing.proof_grace_seconds": 6, "providers.replicate.creates_per_second": 100})
    jobs = await ride_out(idle_relay, outage, 3)
    sent_again = sum(job.attempt > 1 for job in jobs)
    assert 3 <= sent_again < 100 if outage in ("every route", "creates only") else sent_again == 0


@pytest.mark.long
@pytest.mark.timeout(600)
async def test_200_jobs_ride_out_a_minute_of_503_with_default_timings(idle_relay):
    idle_relay.configure({name: None for name in QUICK if not name.startswith("kafka")})
    jobs = await ride_out(idle_relay, "every route", 60)
    seconds = (max(job.finished_at for job in jobs) - min(job.created_at for job in jobs)).total_seconds()
    print(f"{sum(job.attempt > 1 for job in jobs)} sent again; the last ended after {seconds:.0f} s")


async def test_while_a_free_call_fails_no_create_is_risked_and_no_review_opens(idle_relay):
    relay = idle_relay
    relay.configure({"timing.proof_grace_seconds": 2})
    await relay.start()
    relay.sim.faults.outage = 503
    doubted = [await uncertain(relay, await relay.submit()) for _ in range(3)]
    await until_held(relay)
    probe = await relay.submit()
    await eventually(lambda: relay.sql("SELECT FROM tasks WHERE kind = 'submit' AND tries >= 2"))
    assert (len(relay.calls("create")), await relay.reviews()) == (3, [])

    relay.sim.faults.outage = None
    assert [job.attempt for job in await relay.assert_promises([*doubted, probe])] == [2, 2, 2, 1]


async def test_without_a_free_call_one_create_at_a_time_probes(idle_relay):
    relay = idle_relay
    sim = await relay.add_account("runpod", RunpodSim())
    await relay.start(without("submitter"))
    sim.faults.outage = 503

    def submit(number):
        return relay.client.submit("runpod", sim.model, sim.job_input(), key=f"k{number}", if_uncertain="resend")

    jobs = [await submit(number) for number in range(3)]
    await relay.start(["submitter"])  # All three fail together, before any can use up its resends.
    await until_held(relay, "runpod")
    jobs += [await submit(number) for number in range(3, 20)]
    await eventually(lambda: len(sim.calls) >= 5)
    assert sim.calls[4][0] - sim.calls[3][0] >= 1
    sim.faults.outage = None
    assert ({job.state for job in await relay.all_ended(jobs)}, len(sim.bills)) == ({"completed"}, 20)


async def test_one_job_that_always_fails_does_not_hold_the_account(relay):
    relay.sim.faults.gateway_403 = "html"
    await relay.submit()
    await eventually(lambda: relay.sql("SELECT FROM tasks WHERE kind = 'submit' AND tries >= 3"))
    assert (await account(relay)).status == "active"


async def test_a_healthy_fallback_takes_the_jobs_that_were_not_sent(idle_relay):
    relay = idle_relay
    spare = await relay.add_account("spare", ReplicateSim())
    relay.use_file(f"""
        [routes.image]
        targets = [
            {{ provider = "replicate", model = "{MODEL}" }},
            {{ provider = "spare", model = "{MODEL}", fallback = true }},
        ]""")
    relay.configure({"timing.proof_grace_seconds": 60})
    await relay.start()
    relay.sim.faults.outage = 503

    def submit(number):
        return relay.client.submit_to_route("image", {"prompt": f"{number}"}, key=f"k{number}")

    doubted = [await uncertain(relay, await submit(number)) for number in range(3)]
    jobs = await relay.all_ended([await submit(number) for number in range(3, 23)])
    assert {(job.state, job.provider) for job in jobs} == {("completed", "spare")} and len(spare.bills) == 20
    assert {(await relay.client.get(job.job_id)).provider for job in doubted} == {"replicate"}


@pytest.mark.parametrize("offset", [-45, 0, 45])
async def test_a_later_job_proves_a_create_absent_on_the_providers_own_clock(relay, offset):
    relay.sim.faults.update({"clock_offset_seconds": offset, "fail_next": {"create": [503]}})
    job = await relay.submit()
    await relay.review("no_proof")
    jobs = await relay.assert_promises([job, await later_job(relay)])
    assert [(it.state, it.attempt) for it in jobs] == [("completed", 2), ("completed", 1)]
    assert await relay.reviews() == []


async def test_a_later_batch_proves_a_batch_absent(idle_relay):
    relay = idle_relay
    sim = await relay.add_account("openai", OpenAIBatchSim())
    relay.configure({"public_url": None})
    await relay.start()
    sim.faults.fail_next = {"create": [503]}
    job = await relay.client.submit("openai", sim.model, sim.job_input(), key="lost")
    await relay.review("no_proof")
    await relay.client.submit("openai", sim.model, sim.job_input(), key="later")
    assert ((await relay.ended(job)).attempt, len(sim.bills)) == (2, 2)


@pytest.mark.parametrize("offset", [-45, 0, 45])
async def test_a_list_that_lags_past_the_grace_time_never_causes_a_second_bill(relay, offset, monkeypatch):
    relay.sim.faults.update({"clock_offset_seconds": offset})
    earlier = await relay.run()
    with monkeypatch.context() as lagging:
        newest = relay.sim.desk.listed_until()
        lagging.setattr(relay.sim.desk, "listed_until", lambda: newest)
        relay.sim.faults.update({"missing_webhook": 1, "lost_create_reply": 1})
        job = await uncertain(relay, await relay.submit())
        await eventually(lambda: relay.sim.injected["missing_webhook"] == 2)
        relay.sim.faults.update({"missing_webhook": 0, "lost_create_reply": 0})

        later = await later_job(relay)
        assert (await relay.review("no_proof")).recommended is None
        await lookups(relay, job, 3)

    assert [it.attempt for it in await relay.assert_promises([earlier, job, later])] == [1, 1, 1]


@pytest.mark.parametrize("offset", [-45, 45])
async def test_a_record_with_no_name_and_an_altered_input_is_never_taken_for_a_strangers(relay, offset):
    relay.sim.faults.update(BLIND | {"clock_offset_seconds": offset, "altered_input": True, "lost_create_reply": 1})
    job_input = {"prompt": "a fox", "image": "data:text/plain;base64,Zm94", "hf_token": "secret"}
    job = await uncertain(relay, await relay.client.submit("replicate", MODEL, job_input, key="k"))
    relay.sim.faults.lost_create_reply = 0
    await later_job(relay)
    await lookups(relay, job, 3)
    review = await relay.review("no_proof")
    assert ([it.provider_job_id for it in review.candidates], len(relay.sim.bills)) == ([relay.sim.bills[0][0]], 2)


@pytest.mark.parametrize("forgotten_attempt", [False, True])
async def test_a_create_that_landed_late_is_not_sent_again(relay, forgotten_attempt):
    """The same holds for a later attempt, which a restored ledger may have forgotten."""
    relay.sim.faults.update({"fail_next": {"create": [504]}, "list_delay_seconds": 600, "missing_webhook": 1})
    job = await uncertain(relay, await relay.client.submit("replicate", MODEL, {"prompt": "a fox"}, key="k"))
    await later_job(relay)
    token = WebhookTokens(SECRET_KEY).make("replicate", job.job_id, 2 if forgotten_attempt else 1)
    late = await relay.foreign_prediction(input={"prompt": "a fox"}, webhook=f"{relay.url}/webhooks/replicate/{token}")
    relay.sim.faults.list_delay_seconds = 0
    if forgotten_attempt:
        await lookups(relay, job, 3)
        assert [it.provider_job_id for it in (await relay.review("no_proof")).candidates] == [late]
    else:
        assert (await relay.when(job, lambda it: it.provider_job_id)).provider_job_id == late
    assert len(relay.sim.bills) == 2


async def test_a_lost_create_that_was_adopted_is_not_sent_again(relay):
    relay.sim.faults.update(BLIND | {"lost_create_reply": 1})
    job = await uncertain(relay, await relay.submit())
    relay.sim.faults.lost_create_reply = 0
    adoption = {"provider": "replicate", "provider_job_id": relay.sim.bills[0][0]}
    (await relay.http.post("/v1/jobs", json=adoption)).raise_for_status()
    await later_job(relay)
    await lookups(relay, job, 3)
    assert ((await relay.client.get(job.job_id)).attempt, len(relay.sim.bills)) == (1, 2)


async def test_if_uncertain_comes_from_the_request_then_the_route_then_the_account(idle_relay):
    relay = idle_relay
    relay.use_file(f"""
        [routes.image]
        if_uncertain = "resend"
        targets = [{{ provider = "replicate", model = "{MODEL}" }}]""")
    relay.configure({"providers.replicate.if_uncertain": "fail"})
    relay.sim.faults.update({"create_5xx": 1, "list_delay_seconds": 600})
    await relay.start()

    by_account = await relay.run()
    assert (by_account.error.code, by_account.attempt) == ("provider_failed", 1)
    by_request = await relay.client.submit_to_route("image", {"n": 1}, key="a", if_uncertain="review")
    assert (await relay.review("no_proof")).job_id == by_request.job_id
    by_route = await relay.ended(await relay.client.submit_to_route("image", {"n": 2}, key="b"))
    assert (by_route.error.code, by_route.attempt, len(relay.calls("create"))) == ("provider_failed", 3, 5)


async def test_the_facade_fails_what_records_cannot_settle(relay):
    relay.sim.faults.fail_next = {"create": [503]}
    path, body = f"/replicate/v1/models/{MODEL}/predictions", {"input": {"prompt": "a fox"}}
    answer = await relay.http.post(path, json=body, headers={"Prefer": "wait=30"})
    assert (answer.json()["status"], await relay.reviews(), len(relay.calls("create"))) == ("failed", [], 1)


@pytest.mark.parametrize("simulator", [RunwaySim, RunpodSim, OpenAISim])
async def test_a_429_holds_only_its_model(idle_relay, simulator):
    relay = idle_relay
    sim = await relay.add_account("other", simulator())
    relay.configure({"public_url": None})
    await relay.start()
    sim.faults.update({"throttled_models": ["busy"], "retry_after_seconds": 600, "retry_after_header": True})

    def submit(model, key):
        if simulator is RunwaySim:
            return relay.client.submit("other", sim.model, sim.job_input() | {"model": model}, key=key)
        return relay.client.submit("other", model, sim.job_input(), key=key)

    first = await relay.when(await submit("busy", "a"), lambda it: it.waiting.on == "provider_account")
    second = await submit("busy", "b")
    assert (await relay.ended(await submit("idle", "c"), 20)).state == "completed"
    seen = await account(relay, "other")
    assert (seen.status, sim.injected["throttled_models"]) == ("active", 1) and "busy is held" in seen.reason

    sim.faults.throttled_models = ()
    await relay.sql("UPDATE quota_holds SET held_until = now()")
    assert {job.state for job in await relay.all_ended([first, second])} == {"completed"}


@pytest.mark.parametrize("simulator", [RunwaySim, OpenAISim])
async def test_an_empty_balance_holds_the_whole_account_whatever_its_status(idle_relay, simulator):
    relay = idle_relay
    sim = await relay.add_account("other", simulator())
    relay.configure({"public_url": None})
    await relay.start()
    sim.faults.account_status = 402
    jobs = [await relay.client.submit("other", sim.model, sim.job_input(), key=key) for key in "abc"]
    await until_held(relay, "other")
    assert sim.calls[0][2] == (400 if simulator is RunwaySim else 429)
    sim.faults.account_status = None
    assert ({job.state for job in await relay.all_ended(jobs)}, len(sim.bills)) == ({"completed"}, 3)
