import asyncio
import time
from itertools import pairwise

import orjson
import pytest

from jobrelay.client import calls
from jobrelay.sim.fal import FalSim
from jobrelay.sim.signing import WEBHOOK_SECRET, Signer
from tests.support.accounts import UNHURRIED, add_trial, adopted, bystander, logged, run_side_by_side, with_account
from tests.support.relay import without
from tests.support.waiting import each_at_once, eventually


def answers(trial, kind):
    return [status for _, called, status in trial.sim.calls if called == kind]


async def s2_failing_reads_never_resubmit_and_a_422_is_final(relay, fal):
    fal.faults.update({"missing_webhook": 1, "fail_next": {"read": [503] * 3}})
    await fal.completes(await fal.submit(), polling=True)
    await fal.fails(await fal.submit({"reject": "The size 512x512 is not allowed."}), "provider_rejected")
    assert answers(fal, "read")[:3] == [503] * 3 and answers(fal, "create") == [200, 422]


async def s6_a_locked_account_ends_its_jobs_and_keeps_new_ones(relay, fal):
    in_flight, provider_job_id = await fal.held()
    fal.faults.account_status = 403
    first = await fal.until(await fal.submit(), "a hold", lambda it: it.waiting.on == "provider_account")
    assert "locked" in first.waiting.last_error
    waiting = [first, *[await fal.submit() for _ in range(10)]]
    await fal.sim.finish(provider_job_id, webhook=False)
    assert (await fal.ended(in_flight, polling=True)).state == "completed"

    await eventually(lambda: len(answers(fal, "create")) >= 3)
    refusals = fal.call_times("create")[1:]
    assert min(later - earlier for earlier, later in pairwise(refusals)) > 0.4
    fal.faults.account_status = None
    assert {job.state for job in await relay.all_ended(waiting)} == {"completed"} and len(fal.sim.bills) == 12


async def s7_the_webhook_is_in_the_query_and_the_input_is_unchanged(relay, fal):
    job_input = {"prompt": "a fox & a hen?", "seed": 18446744073709551615}
    job = await relay.client.submit(fal.account, "a/b", job_input, key="s7")
    fal.job_ids.append(job.job_id)
    at_fal = fal.sim.jobs[(await fal.completes(job)).provider_job_id]
    assert at_fal.input == job_input and at_fal.webhook.startswith(f"{fal.bare_url}/{job.job_id}.1.")


async def s13_a_null_payload_is_fetched(relay, fal):
    fal.faults.null_payload = True
    for script in ({"files": 2}, {"shape": "raw"}):
        assert (await fal.completes(await fal.submit(script))).output_assets[0].content_type == "image/png"
    assert answers(fal, "result") == [200, 200]


async def s15_only_ed25519_passes(relay, fal):
    job, provider_job_id = await fal.held()
    body = orjson.dumps({"request_id": provider_job_id, "status": "ERROR"})
    by_hmac = Signer(WEBHOOK_SECRET).headers("msg_1", body, int(time.time()))
    in_fals_header = fal.sim.webhook_headers(body) | {"X-Fal-Webhook-Signature": by_hmac["webhook-signature"]}
    for headers in ({}, by_hmac, in_fals_header, fal.sim.webhook_headers(body + b" ")):
        assert (await relay.post_webhook(body, fal.sim.jobs[provider_job_id].webhook, headers)).status_code == 401
    assert await logged(relay, fal) == []
    await fal.sim.finish()
    await fal.completes(job)


@with_account(user_id=FalSim.user_id)
async def s16_another_user_is_refused_and_keys_outlast_their_server(relay, fal):
    await fal.completes(await fal.submit())
    job, provider_job_id = await fal.held()
    fal.faults.keys_down, fal.sim.user_id = True, "another-user"
    for url in (None, fal.bare_url):
        assert await fal.sim.send_webhook(provider_job_id, "failed", url) == 401
    fal.sim.user_id = FalSim.user_id
    await fal.sim.finish()
    await fal.completes(job)
    assert answers(fal, "read") == []


async def s22_the_result_call_decides(relay, fal):
    fal.faults.update({"missing_webhook": 1, "status_has_error": False})
    refused = await fal.fails(await fal.submit({"status": "invalid_input"}), "provider_failed", polling=True)
    assert "content policy" in refused.error.message
    await fal.fails(await fal.submit({"status": "timed_out"}), "provider_failed", polling=True)
    assert (await fal.ended(await fal.submit({"status": "canceled"}), polling=True)).state == "canceled"
    fal.faults.fail_next = {"result": [503]}
    await fal.completes(await fal.submit(), polling=True)
    assert 503 in answers(fal, "result")


async def s25_a_nested_model_is_read_where_it_lives(relay, fal):
    fal.faults.missing_webhook = 1
    for model in ("fal-ai/kling-video/v2/master/text-to-video", "workflows/acme/flow"):
        for null_urls in (False, True):
            fal.sim.model, fal.faults.null_urls = model, null_urls
            await fal.completes(await fal.submit(), polling=True)


async def s35_no_key_follows_a_status_url(relay, fal):
    fal.faults.missing_webhook = 1
    async with bystander() as (url, seen):
        elsewhere = dict.fromkeys(("status_url", "response_url", "cancel_url"), f"{url}/requests/1")
        await fal.completes(await fal.submit({"extra": elsewhere}), polling=True)
    assert seen == []


async def a_running_job_shows_its_logs(relay, fal):
    job, provider_job_id = await fal.held({"tokens": ["a"]})
    await fal.sim.step(provider_job_id)

    async def shows_logs():
        return "Token 1" in ((await relay.client.send(calls.live(job.job_id))).logs or "")

    await eventually(shows_logs)
    await fal.sim.finish()
    await fal.completes(job)


@with_account(user_id=FalSim.user_id, adopt_into="default")
async def another_applications_request_is_adopted(relay, fal):
    url, key = f"{fal.sim.base_url}/{fal.sim.model}", {"Authorization": f"Key {fal.sim.api_key}"}
    await relay.http.post(url, params={"fal_webhook": fal.bare_url}, json=fal.sim.job_input(), headers=key)
    await fal.completes(await adopted(relay, fal))


async def test_what_went_wrong_with_fal_elsewhere(idle_relay):
    await run_side_by_side(
        idle_relay,
        FalSim,
        s2_failing_reads_never_resubmit_and_a_422_is_final,
        s6_a_locked_account_ends_its_jobs_and_keeps_new_ones,
        s7_the_webhook_is_in_the_query_and_the_input_is_unchanged,
        s13_a_null_payload_is_fetched,
        s15_only_ed25519_passes,
        s16_another_user_is_refused_and_keys_outlast_their_server,
        s22_the_result_call_decides,
        s25_a_nested_model_is_read_where_it_lives,
        s35_no_key_follows_a_status_url,
        a_running_job_shows_its_logs,
        another_applications_request_is_adopted,
    )


async def test_a_kill_then_the_same_key_gives_the_same_job(idle_relay):
    relay = idle_relay
    sim = await relay.add_account("fal", FalSim())
    relay.configure({"public_url": None})
    node, job_input = await relay.spawn(["api", "submitter"]), sim.job_input()
    job = await relay.client.submit("fal", sim.model, job_input, key="s3")
    await relay.when(job, lambda it: it.provider_job_id)
    node.kill()

    await relay.start(port=relay.port)
    again = await relay.ended(await relay.client.submit("fal", sim.model, job_input, key="s3"))
    assert (again.job_id, again.state) == (job.job_id, "completed")
    assert len(sim.bills) == len(await relay.completions()) == 1


@pytest.mark.parametrize("count", [50, pytest.param(1000, marks=pytest.mark.long)])
async def test_last_webhook_and_last_poll_together_on_two_workers(idle_relay, count):
    relay = idle_relay
    fal = await add_trial(relay, "fal", FalSim())
    relay.configure(UNHURRIED)
    await relay.start(["api", "receiver", "processor", "publisher"])
    await asyncio.gather(*(relay.spawn(without("api", "receiver", "processor", "publisher")) for _ in range(2)))
    jobs = [job for job, _ in await each_at_once(lambda _: fal.held({"file_bytes": 2000}), range(count), 25)]
    await fal.sim.finish(webhook=False)
    await relay.sql("UPDATE tasks SET due_at = now() WHERE kind = 'poll'; NOTIFY jobrelay, 'test poll:fal'")
    await eventually(lambda: fal.call_times("read"))
    assert set(await each_at_once(fal.sim.send_webhook, fal.sim.jobs)) == {200}

    assert {job.state for job in await relay.all_ended(jobs)} == {"completed"}
    assert sorted(event["subject"] for event in await relay.completions(count)) == sorted(fal.job_ids)
    assert len(await relay.objects()) == len(fal.sim.bills) == count

    async def both_told():
        return {event["source"] for event in await relay.events("provider-events")} == {"webhook", "poll"}

    await eventually(both_told)
