"""Runway's own client, which here checks every reply against its types."""

import pytest
import runwayml

from jobrelay.sim.runway import RunwaySim


@pytest.fixture
async def runway(serve):
    sim, http = await serve(RunwaySim(), {})
    async with runwayml.AsyncRunwayML(
        api_key=sim.api_key, base_url=sim.url, max_retries=0, http_client=http, _strict_response_validation=True
    ) as sdk:
        body = {"model": "gen4_image", "prompt_text": "a fox", "ratio": "1024:1024"}
        task = await sdk.text_to_image.create(**body, extra_body={"sim": {"hold": "starting"}})
        yield sim, http, sdk, task.id


async def test_links_are_renewed_and_a_late_cancel_deletes(runway):
    sim, http, sdk, id = runway
    assert (await http.get(f"/tasks/{id}")).status_code == 400
    assert (await sdk.tasks.retrieve(id)).status == "PENDING"
    await sim.start(id)
    assert (await sdk.tasks.retrieve(id)).status == "RUNNING"
    await sim.finish()
    [old] = (await sdk.tasks.retrieve(id)).output
    sim.expire_links(id)
    [fresh] = (await sdk.tasks.retrieve(id)).output
    assert [(await http.get(url)).status_code for url in (old, fresh)] == [401, 200]
    await sdk.tasks.delete(id)
    assert (await http.get(fresh)).status_code == 404
    with pytest.raises(runwayml.NotFoundError):
        await sdk.tasks.retrieve(id)


async def test_a_canceled_task_reads_either_way(runway):
    sim, _, sdk, id = runway
    await sdk.tasks.delete(id)
    assert (await sdk.tasks.retrieve(id)).status == "CANCELLED"
    sim.faults.canceled_is_gone = True
    for call in (sdk.tasks.retrieve, sdk.tasks.delete):
        with pytest.raises(runwayml.NotFoundError):
            await call(id)


async def test_a_failure_may_have_no_code(runway):
    sim, _, sdk, id = runway
    await sim.finish(id, "failed")
    task = await sdk.tasks.retrieve(id)
    assert (task.status, task.failure, task.failure_code) == ("FAILED", "The simulated model failed.", None)


async def test_a_script_can_give_a_failure_its_code(runway):
    sim, _, sdk, _ = runway
    body = {"model": "gen4_image", "prompt_text": "a fox", "ratio": "1024:1024"}
    created = await sdk.text_to_image.create(**body, extra_body={"sim": {"hold": True, "error_code": "SAFETY.INPUT"}})
    await sim.finish(created.id, "failed")
    assert (await sdk.tasks.retrieve(created.id)).failure_code == "SAFETY.INPUT"
