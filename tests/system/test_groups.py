"""Groups, batches, and jobs that come after several others."""

import orjson
import pytest
from aiohttp import web
from standardwebhooks import Webhook

from jobrelay.client import ApiError, calls
from tests.support.endpoint import Endpoint
from tests.support.relay import MODEL
from tests.support.waiting import eventually


def request(key, script=None, **fields):
    return {"key": key, "provider": "replicate", "model": MODEL, "input": {"sim": script or {}}, **fields}


async def batch(relay, *requests):
    return (await relay.client.send(calls.create_many(requests))).items


async def group_events(relay, count):
    async def enough():
        return events if len(events := await relay.events("groups")) >= count else None

    return await eventually(enough)


async def test_a_closed_group_ends_once_with_one_event_and_its_callback(idle_relay):
    relay, name, statuses = idle_relay, "order/7 é", [503, 200]
    relay.use_file(f'[providers.replicate.prices]\n"{MODEL}" = {{ per_job = 0.01 }}')
    relay.configure({"callbacks.private_hosts": "127.0.0.1", "timing.callback_retry_first_seconds": 0.1})
    await relay.start()
    requests = [request("a", group=name), request("b", {"status": "failed"}, group=name)]
    requests += [request("c", {"hold": True}, group=name), request(None), request("a", {"files": 2}, group=name)]
    items = await batch(relay, *requests)
    assert [it.status for it in items] == [201, 201, 201, 400, 409]
    assert [it.problem.code for it in items[3:]] == ["key_missing", "key_conflict"]
    alone = await relay.client.submit("replicate", MODEL, {"sim": {}}, key="a", group=name)
    assert alone.job_id == items[0].job.job_id
    await relay.all_ended([it.job for it in items[:2]])
    held = await relay.when(items[2].job, lambda it: it.state == "running")

    async def handle(_):
        return web.Response(status=statuses.pop(0))

    async with Endpoint(handle) as endpoint:
        for _ in range(2):
            group = await relay.client.send(calls.close_group(name, f"{endpoint.url}/done?token=secret"))
        assert (group.jobs, group.states["running"], group.cost.amount, group.ended_at) == (3, 1, "0.01", None)
        late, repeat = await batch(relay, request("d", group=name), requests[0])
        assert (late.problem.code, repeat.status) == ("group_closed", 200)

        await relay.sim.finish(held.provider_job_id)
        group = await relay.client.send(calls.group(name, wait_seconds=60))
        assert (group.states["completed"], group.states["failed"], group.cost.amount) == (2, 1, "0.02")

        async def is_delivered():
            return ((await relay.client.send(calls.group(name))).callback or "").startswith("delivered on try 2")

        await eventually(is_delivered)
    secret = (await relay.client.send(calls.callback_secret())).secret
    (event,) = await group_events(relay, 1)
    assert [Webhook(secret).verify(body, dict(headers)) for _, headers, body in endpoint.requests] == [event] * 2
    assert (event["subject"], event["type"], event["data"]["jobs"]) == (name, "jobrelay.group.ended", 3)
    assert b"secret" not in orjson.dumps(await relay.events("group-transitions"))

    # A retry still joins it, and there is no second event. The next group's event shows that none is on its way.
    await relay.ended(await relay.client.send(calls.steer(items[1].job.job_id, "retry")))
    await batch(relay, *(request(f"held {it}", {"hold": True}, group="other") for it in range(3)))
    await relay.client.send(calls.cancel_group("other"))
    events = await group_events(relay, 2)
    assert sorted((it["subject"], it["data"]["states"]["canceled"]) for it in events) == [(name, 0), ("other", 3)]
    with pytest.raises(ApiError, match="No job has the group"):
        await relay.client.send(calls.close_group("mistyped"))
    await relay.command("audit")


async def test_a_job_comes_after_several_jobs_or_a_group(relay):
    def says(word, **more):
        return request(word, {"output": {"word": word}, **more}, group="parts", user="ann")

    async def sent_input(key, after, path="$[*].output.word"):
        job = await relay.client.submit("replicate", MODEL, {"words": {"$after": path}}, key=key, after=after)
        job = await relay.ended(job)
        assert job.user == "ann"
        return job.error.code if job.error else relay.sim.jobs[job.provider_job_id].input["words"]

    b, a, c = (it.job.job_id for it in await batch(relay, says("b"), says("a"), says("c", status="failed")))
    assert await sent_input("listed", [b, a]) == ["b", "a"]
    assert await sent_input("one of them", [b, a], "$[-1].output.word") == "a"
    assert await sent_input("lacking", [b, a], "$[*].output.other") == "earlier_job_failed"
    assert await sent_input("failed", [a, c]) == "earlier_job_failed"
    with pytest.raises(ApiError, match="Close it first"):
        await sent_input("too early", {"group": "parts"})

    (last,) = await batch(relay, says("d", hold=True))
    await relay.client.send(calls.close_group("parts"))
    lenient = {"group": "parts", "allow_failures": True}
    job_input = {"words": {"$after": "$[*].output.word"}}
    waiting = await relay.client.submit("replicate", MODEL, job_input, key="lenient", after=lenient)
    running = await relay.when(last.job, lambda it: it.state == "running")
    assert (await relay.client.get(waiting.job_id)).waiting.on == "earlier_job"
    await relay.sim.finish(running.provider_job_id)
    assert await sent_input("lenient", lenient) == ["a", "b", "d"]
    assert await sent_input("strict", {"group": "parts"}) == "earlier_job_failed"


async def test_a_batch_past_its_limit_or_with_a_malformed_job_creates_nothing(tenant):
    for requests, complaint in (([request("a")] * 1001, "length <= 1000"), ([request("a"), {"usr": 1}], r"jobs\[1\]")):
        with pytest.raises(ApiError, match=complaint):
            await batch(tenant, *requests)
    assert (await tenant.client.send(calls.jobs())).items == []
