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


async def test_trainings(sim, sdk, receiver):
    def train(destination):
        options = {"destination": destination, "webhook": receiver.url, "webhook_events_filter": ["completed"]}
        return sdk.trainings.async_create("acme/trainer", VERSION, {"sim": {"hold": True}}, **options)

    done, canceled = await train("acme/mine"), await train("acme/mine")
    await sim.finish(done.id)
    done = await sdk.trainings.async_get(done.id)
    assert done.output["version"].startswith("acme/mine:")
    assert receiver.bodies[0]["output"] == done.output
    assert done.urls["get"] == f"{sim.base_url}/trainings/{done.id}"
    assert (await sdk.trainings.async_cancel(canceled.id)).status == "canceled"
    assert [training.id for training in await sdk.trainings.async_list()] == [canceled.id, done.id]
    assert list(await sdk.predictions.async_list()) == []
    sim.faults.missing_models = ("acme/none",)
    for refused in (train("acme/none"), sdk.predictions.async_get(done.id)):
        with pytest.raises(ReplicateError, match="404"):
            await refused


async def test_tokens_come_as_a_stream_and_as_an_iterator(sim, sdk):
    input = {"sim": {"tokens": ["One", " two\nlines", "."], "run_seconds": 0.05}}
    events = [event async for event in await sdk.async_stream("acme/writer", input=input)]
    assert [str(event) for event in events] == ["One", " two\nlines", ".", ""]
    sim.faults.iterator_versions = True
    tokens = await sdk.async_run(f"acme/writer:{VERSION}", input, wait=False)
    assert [token async for token in tokens] == input["sim"]["tokens"]


async def test_a_held_job_grows_a_step_at_a_time(sim, sdk, receiver):
    input = {"sim": {"tokens": ["a", "b", "c"], "hold": True, "logs_bytes": 0, "metrics": {"image_count": 2}}}
    prediction = await sdk.predictions.async_create(VERSION, input=input, webhook=receiver.url)
    await sim.step(prediction.id, 2)
    grown = [(body["output"], body["logs"]) for body in receiver.bodies]
    assert grown == [(["a"], "\nToken 1"), (["a", "b"], "\nToken 1\nToken 2")]
    await sim.finish(status="failed")
    await prediction.async_reload()
    assert (prediction.metrics["output_token_count"], prediction.metrics["image_count"]) == (2, 2)
    with pytest.raises(RuntimeError, match="E1000"):
        [event async for event in prediction.async_stream()]
