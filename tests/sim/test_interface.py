"""Every simulator obeys the same controls. Only the way to create, read and cancel differs."""

import json
from pathlib import Path
from uuid import uuid4

import httpx
import pytest

from jobrelay.sim.catalog import FROM_EXCHANGES, SIMULATORS
from jobrelay.sim.openai import OpenAIBatchSim

# The conformance suite and the official SDKs steer the simulators that serve a file of exchanges.
KINDS = {name: it for name, it in SIMULATORS.items() if name not in FROM_EXCHANGES} | {"openai-batch": OpenAIBatchSim}
HEADERS = {
    "fal": {"Authorization": "Key k"},
    "bfl": {"x-key": "k"},
    "runway": {"Authorization": "Bearer k", "X-Runway-Version": "2024-11-06"},
}
READS = {
    "replicate": "/predictions/{id}",
    "fal": "/fal-ai/flux/requests/{id}/status",
    "runpod": "/{sim.model}/status/{id}",
    "openai": "/responses/{id}",
    "openai-batch": "/batches/{id}",
    "bfl": "{sim.url}/us1/v1/get_result?id={id}",
    "runway": "/tasks/{id}",
    "file-cloud": "/transformations/{id}",
}


def kinds(trait=None):
    return pytest.mark.parametrize("kind", [k for k, sim in KINDS.items() if not trait or getattr(sim.traits, trait)])


async def create(kind, sim, http, hook, **script):
    input = sim.job_input(script)
    match kind:
        case "replicate":
            body = {"input": input, "webhook": hook, "webhook_events_filter": ["completed"]}
            return await http.post(f"/models/{sim.model}/predictions", json=body)
        case "fal":
            return await http.post(f"/{sim.model}", json=input, params={"fal_webhook": hook})
        case "runpod":
            return await http.post(f"/{sim.model}/run", json={"input": input, "webhook": hook})
        case "openai":
            return await http.post("/responses", json={"model": sim.model, "background": True, **input})
        case "openai-batch":
            rows = "\n".join(json.dumps({"method": "POST", "url": input["endpoint"], **r}) for r in input["requests"])
            file = await http.post("/files", data={"purpose": "batch"}, files={"file": ("in.jsonl", rows)})
            body = {"input_file_id": file.json()["id"], "endpoint": input["endpoint"], "completion_window": "24h"}
            return await http.post("/batches", json=body)
        case "cog":
            body = {"input": input, "webhook": hook, "webhook_events_filter": ["completed"]}
            return await http.put(f"/predictions/{uuid4()}", json=body, headers={"Prefer": "respond-async"})
        case "file-cloud":
            return await http.post("/transformations", json=input)
    return await http.post(f"/{sim.model}", json=input)


@pytest.fixture
async def served(kind, serve, receiver):
    sim, http = await serve(KINDS[kind](run_seconds=0, api_key="k", webhook_url=receiver.url), HEADERS.get(kind))
    return sim, http, lambda **script: create(kind, sim, http, receiver.url, **script)


@kinds()
async def test_only_a_create_that_acts_is_billed(served):
    sim, _, create = served
    sim.faults.fail_next = {"create": [429, 503, 0]}
    assert [(await create()).status_code for _ in range(2)] == [429, 503]
    assert sim.bills == []
    with pytest.raises(httpx.TransportError):
        await create()
    [(id, _)] = sim.bills
    await sim.finish(id)
    assert (sim.jobs[id].status, len(sim.file_sha256s(id))) == ("succeeded", 1)


@kinds("can_read")
async def test_a_held_job_shows_each_status_and_unknown_fields(kind, served):
    sim, http, create = served
    await create(hold="starting", extra={"novelty": 1})
    [id] = sim.jobs
    url = READS[kind].format(sim=sim, id=id)
    bodies = [(await http.get(url)).json()]
    for move in (sim.start(id), sim.finish(id, "warming_up"), sim.finish(id, "succeeded")):
        await move
        bodies.append((await http.get(url)).json())
    assert len({body["status"] for body in bodies}) == 4
    assert bodies[2]["status"] == "warming_up"
    assert all(body["novelty"] == 1 for body in bodies)
    assert (await http.get(url, headers={"Authorization": "wrong", "x-key": "wrong"})).status_code == 401


@kinds("has_webhooks")
async def test_an_end_is_announced_and_retried(served, receiver, until):
    sim, _, create = served
    await create(hold=True)
    [id] = sim.jobs
    receiver.statuses = [503]
    await sim.finish(id, "failed")
    await until(lambda: len(sim.deliveries) == 2)
    assert sim.deliveries == [(id, "failed", 503), (id, "failed", 200)]
    assert id.encode() in receiver.received[1].body


@kinds("signs_webhooks")
async def test_forgeries_are_well_formed(served, receiver):
    sim, _, create = served
    await create(hold=True)
    [id] = sim.jobs
    for forgery in ("unsigned", "wrong_key", "stale", "altered_body"):
        await sim.send_webhook(id, "succeeded", forgery=forgery)
    unsigned, wrong_key, stale, altered = receiver.received

    def header(webhook, suffix):
        return next((value for name, value in webhook.headers.items() if name.lower().endswith(suffix)), None)

    assert header(unsigned, "signature") is None
    assert len(header(wrong_key, "signature")) == len(header(stale, "signature"))
    assert int(header(wrong_key, "timestamp")) - int(header(stale, "timestamp")) > 3000
    assert json.loads(altered.body)["altered"]


async def test_the_manuals_simulator_works(serve):
    manual = (Path(__file__).parents[2] / "docs/simulator.md").read_text()
    names = {}
    exec(manual.rpartition("```python")[2].partition("```")[0], names)
    sim, http = await serve(names["AcmeSim"]())
    id = (await http.post("/jobs", json=sim.job_input({"hold": True}))).json()["id"]
    await sim.finish()
    job = (await http.get(f"/jobs/{id}")).json()
    assert (job["state"], (await http.get(job["files"][0])).content) == ("DONE", sim.jobs[id].file(0).read())


@pytest.mark.parametrize(
    ("kind", "switch", "end", "sign"),
    [
        ("fal", "null_urls", "succeeded", '"status_url":null'),
        ("fal", "status_has_error", "canceled", "client_cancelled"),
        ("runway", "canceled_with_one_l", "canceled", '"CANCELED"'),
        ("replicate", "echo_webhook", "succeeded", '"webhook"'),
    ],
)
async def test_a_switch_gives_both_answers(kind, served, switch, end, sign):
    sim, http, create = served
    await create(hold=True)
    [id] = sim.jobs
    await sim.finish(id, end)
    for value in (True, False):
        sim.faults.update({switch: value})
        assert (sign in (await http.get(READS[kind].format(sim=sim, id=id))).text) == value


@pytest.mark.parametrize("kind", ["runpod"])
async def test_a_cancel_can_lose_the_race_and_an_end_can_be_silent(served):
    sim, http, create = served
    sim.faults.update({"finish_before_cancel": True, "silent_ends": ["succeeded"]})
    cancel = f"/{sim.model}/cancel/{(await create(hold=True)).json()['id']}"
    assert (await http.post(cancel)).json()["status"] == "COMPLETED"
    sim.faults.cancel_always_says_canceled = True
    assert (await http.post(cancel)).json()["status"] == "CANCELLED"
    loud = (await create(hold=True)).json()["id"]
    await sim.finish(loud, "timed_out")
    assert sim.deliveries == [(loud, "timed_out", 200)]
