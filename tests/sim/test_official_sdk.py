"""Replicate's own client cannot tell the simulator from the service."""

import asyncio

import pytest
import replicate
from replicate.exceptions import ModelError, ReplicateError
from replicate.webhook import InvalidSignatureError

VERSION = "5c7d" * 16


@pytest.fixture
def sdk(sim):
    client = replicate.Client(sim.api_key, base_url=sim.url)
    client.poll_interval = 0.01
    return client


@pytest.mark.parametrize("model", ["acme/painter", f"acme/painter:{VERSION}"])
@pytest.mark.parametrize("wait", [True, False])
async def test_run_returns_the_output(sim, sdk, model, wait):
    output = await asyncio.to_thread(sdk.run, model, {"prompt": "a fox"}, wait=wait)
    [(id, billed_input)] = sim.bills
    assert output == [f"{sim.url}/files/{id}/out-0.png"]
    assert billed_input == {"prompt": "a fox"}


async def test_run_raises_when_the_model_fails(sdk):
    with pytest.raises(ModelError, match="E1000"):
        await sdk.async_run("acme/painter", {"sim": {"status": "failed"}})


@pytest.mark.parametrize("route", [{"version": VERSION}, {"model": "acme/painter"}, {"deployment": "acme/x"}])
async def test_create_and_wait_on_each_route(sdk, route):
    prediction = await sdk.predictions.async_create(input={}, **route)
    assert prediction.status == "starting"
    await prediction.async_wait()
    assert prediction.status == "succeeded"


async def test_list_pages_from_the_newest(sim, sdk, caller):
    for _ in range(105):
        await caller.start()
    first = await sdk.predictions.async_list()
    await caller.start()
    second = await sdk.predictions.async_list(first.next)
    assert (len(first), first.previous, second.next) == (100, None, None)
    assert [item.id for item in [*first, *second]] == list(sim.predictions)[104::-1]
    assert (await sdk.predictions.async_list(second.previous)).results == first.results


async def test_cancel(sim, sdk):
    prediction = await sdk.predictions.async_create(VERSION, input={"sim": {"hold": True}})
    await prediction.async_cancel()
    await sim.finish()
    assert prediction.status == sim.predictions[prediction.id].status == "canceled"


async def test_a_real_delivery_validates(sdk, receiver, until):
    await sdk.predictions.async_create(VERSION, input={}, webhook=receiver.url, webhook_events_filter=["completed"])
    await until(lambda: receiver.received)
    [(headers, body)] = receiver.received
    secret = await sdk.webhooks.default.async_secret()
    sdk.webhooks.validate(headers=headers, body=body.decode(), secret=secret, tolerance=300)
    with pytest.raises(InvalidSignatureError):
        sdk.webhooks.validate(headers=headers, body=body.decode() + " ", secret=secret)


async def test_account_and_a_wrong_token(sim, sdk):
    assert (await sdk.accounts.async_current()).username == "simulated"
    with pytest.raises(ReplicateError) as refusal:
        await replicate.Client("wrong", base_url=sim.url).async_run("acme/painter")
    assert (refusal.value.status, refusal.value.title, sim.bills) == (401, "Unauthenticated", [])
