"""One tenant's waiting requests, and what they leave for the others."""

import asyncio
import tracemalloc

import aiohttp
import orjson
import pytest

from jobrelay.settings import MIB
from tests.support.facade import ROOT, predict
from tests.support.relay import MODEL
from tests.support.waiting import eventually

FACADE = f"{ROOT}/models/{MODEL}/predictions"


@pytest.mark.parametrize("path", [FACADE, "/v1/jobs"])
async def test_waiting_creates_hold_no_body(idle_relay, path):
    relay, count, image = idle_relay, 70, "x" * MIB
    node = await relay.start(["api"])
    bob = relay.http_with(await relay.new_key("bob"))
    fields = {} if path == FACADE else {"provider": "replicate", "model": MODEL}
    body = orjson.dumps({**fields, "input": {"image": image}})

    async def post(number):
        headers = {"Authorization": f"Bearer {relay.api_key}", "Prefer": "wait=55", "Idempotency-Key": f"{number}"}
        async with session.post(relay.url + path, data=memoryview(body), headers=headers) as response:
            return response.status, await response.json()

    async def are_recorded():
        return await relay.sql("SELECT count(*) FROM jobs") == [(len(waits),)]

    waits = []
    async with aiohttp.ClientSession() as session:
        tracemalloc.start()
        try:
            for first in range(0, count, 10):
                waits += [asyncio.create_task(post(number)) for number in range(first, first + 10)]
                await eventually(are_recorded)
            await eventually(lambda: tracemalloc.get_traced_memory()[0] < count * MIB // 2, 20)
        finally:
            tracemalloc.stop()
        await predict(bob, input={"image": image})
        assert not any(it.done() for it in waits)
        await node.stop()
        answers = await asyncio.gather(*waits)
    assert {status for status, _ in answers} == {201}
    if path == FACADE:
        assert all(it["input"] in ({"image": image}, None) for _, it in answers) and any(
            it["input"] for _, it in answers
        )


@pytest.mark.parametrize("kind", ["wait", "events", "facade stream"])
async def test_one_tenants_waits_and_streams_leave_room_for_another(idle_relay, kind):
    relay = idle_relay
    relay.configure({"limits.requests_max": 20})
    await relay.start()
    # A create without a key would keep its place for a moment after its answer.
    prediction = await predict(relay.http, {"hold": True}, headers={"Idempotency-Key": "k"})
    url, headers = {
        "wait": (f"/v1/jobs/{prediction['id']}", {"Prefer": "wait=60"}),
        "events": (f"/v1/jobs/{prediction['id']}/events", {"Accept": "text/event-stream"}),
        "facade stream": (prediction["urls"]["stream"], {}),
    }[kind]
    callers = [relay.http, relay.http_with(await relay.new_key("default"))]
    waits = [asyncio.create_task(callers[number % 2].get(url, headers=headers)) for number in range(20)]
    await eventually(lambda: sum(it.done() for it in waits) >= 3)
    assert all("this tenant's share of limits.requests_max" in it.result().text for it in waits if it.done())

    bob = relay.http_with(await relay.new_key("bob"))
    assert (await predict(bob, headers={"Prefer": "wait"}))["status"] == "succeeded"
    await relay.sim.finish()
    assert {it.status_code for it in await asyncio.gather(*waits)} == {200, 503}
    assert (await relay.http.get("/v1/jobs")).status_code == 200
