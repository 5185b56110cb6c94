"""What becomes of providers' odd and large payloads, from the webhook or reply to the store, the log and a replay."""

import orjson
from aiohttp import web

from jobrelay.sim.cog import CogSim
from jobrelay.storage.base import read_whole
from jobrelay.streams.intake import WHOLE_PROGRESS_BYTES_MAX
from tests.support.accounts import UNHURRIED
from tests.support.endpoint import Endpoint
from tests.support.odd_values import ODD_VALUES, with_odd
from tests.support.relay import MODEL
from tests.support.waiting import eventually

FILE = "data:text/plain,paid"
ODD_FIELDS = {"logs": "ODD", "metrics": {"loss": "ODD"}, "input": {"a": "ODD"}, "created_at": "ODD"}


async def assert_replay_agrees(relay):
    assert (await relay.command("replay", "--json")).stdout == ""
    assert await relay.sql("SELECT FROM dead_letters") == []


async def test_an_odd_value_in_a_signed_webhook_costs_no_job(idle_relay):
    relay = idle_relay
    relay.configure(UNHURRIED)
    await relay.start()
    jobs = await relay.submit_many(len(ODD_VALUES), {"hold": True})
    for job, (odd, _) in zip(jobs, ODD_VALUES.values(), strict=True):
        running = await relay.when(job, lambda it: it.state == "running")
        end = {"id": running.provider_job_id, "status": "succeeded", "output": [FILE], **ODD_FIELDS}
        body = b"\xef\xbb\xbf" + with_odd(end, odd)
        signed_without_its_mark = relay.sim.webhook_headers(body[3:])
        assert (await relay.post_webhook(body, headers=signed_without_its_mark)).status_code == 401
        assert (await relay.post_webhook(body)).status_code == 200
    for job in await relay.all_ended(jobs):
        assert (await relay.http.get(job.output[0])).content == b"paid"
    assert len(await relay.completions(len(jobs))) == len(jobs) and await relay.events("transitions")
    await assert_replay_agrees(relay)


async def test_an_odd_value_in_every_reply_costs_no_job(idle_relay):
    relay, odd_values = idle_relay, [odd for odd, _ in ODD_VALUES.values()]

    async def provider(request):
        if request.method == "POST":
            reply = {"id": f"p{(await request.json())['input']['number']}", "status": "starting"}
        else:
            reply = {"id": request.path.rpartition("/")[2], "status": "succeeded", "output": [FILE]}
        return web.Response(body=with_odd(reply | ODD_FIELDS, odd_values[int(reply["id"][1:])]))

    async with Endpoint(provider) as endpoint:
        relay.configure({"providers.replicate.base_url": endpoint.url, "timing.poll_first_with_webhooks_seconds": 0.1})
        await relay.start()
        jobs = [
            await relay.client.submit("replicate", MODEL, {"number": n}, key=str(n)) for n in range(len(odd_values))
        ]
        for job in await relay.all_ended(jobs):
            assert (await relay.http.get(job.output[0])).content == b"paid"
    await assert_replay_agrees(relay)


async def test_what_is_stored_does_not_grow_with_progress_events(idle_relay):
    relay = idle_relay
    relay.configure(UNHURRIED)
    await relay.start()
    for input_bytes in (1_000_000, 250_000):
        job = await relay.held()
        echo = {"id": job.provider_job_id, "input": {"image": "ECHO" * (input_bytes // 4)}}
        for step in range(1, 9):
            progress = {
                "status": "processing",
                "logs": "step\n" * step * 20_000,
                "output": ["a" * 300_000] * (step // 7),
            }
            assert (await relay.post_webhook(echo | progress)).status_code == 200
        assert await relay.objects("inbox/") == []
        await relay.post_webhook(echo | {"status": "succeeded", "output": "done"})
        assert (await relay.ended(job)).output == "done"
    records = await relay.records("provider-events")
    large = [orjson.loads(it.value()) for it in records if len(it.value()) > WHOLE_PROGRESS_BYTES_MAX]
    assert [event["observation"]["state"] for event in large] == ["completed"] and await relay.objects("inbox/") == []

    job, text = await relay.held(), "a long answer " * 30_000
    await relay.post_webhook(echo | {"id": job.provider_job_id, "status": "succeeded", "output": text, "logs": "all"})
    assert (await relay.ended(job)).state == "completed"
    (key,) = await relay.objects("inbox/")
    stored = orjson.loads(await read_whole(relay.store(), key))
    assert stored == {"id": job.provider_job_id, "status": "succeeded", "output": text, "logs": "all"}
    await assert_replay_agrees(relay)


async def test_cog_shows_live_output_beside_a_large_input(idle_relay):
    relay = idle_relay
    cog = await relay.add_account("cog", CogSim(), live_output=True)
    await relay.start()
    job = await relay.held(provider="cog")
    echo = {"image": "ECHO" * 250_000}
    await cog.send_webhook(job.provider_job_id, "processing", input=echo, output=["One", " and"], logs="warming up")

    async def shown():
        return [orjson.loads(content) for (content,) in await relay.sql("SELECT content FROM live_outputs")]

    async def shows_it():
        return [(it["output"], it["logs"]) for it in await shown()] == [(["One", " and"], "warming up")]

    await eventually(shows_it)
    assert "ECHO" not in str(await shown()) and await relay.objects("inbox/") == []
