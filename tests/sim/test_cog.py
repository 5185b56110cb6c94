"""Cog has slots, no memory of ended predictions and no status route."""

import pytest

from jobrelay.sim.cog import CogSim


@pytest.fixture
async def cog(serve, receiver):
    sim, http = await serve(CogSim(run_seconds=0), {"Prefer": "respond-async"})

    def put(id, **script):
        body = {"input": {"sim": {"hold": True, **script}}, "webhook": receiver.url}
        return http.put(f"/predictions/{id}", json=body | {"webhook_events_filter": ["completed"]})

    return sim, http, put


async def test_a_put_is_idempotent_only_while_it_runs(cog, receiver):
    sim, http, put = cog
    assert [(await put(id, shape="file")).status_code for id in ("a", "a", "b")] == [202, 202, 409]
    assert (await http.get("/health-check")).json() == {"status": "BUSY"}
    assert (await http.get("/predictions/a")).status_code == 405
    await sim.finish()
    assert receiver.bodies[0]["output"].startswith("data:image/png;base64,")
    await put("a")
    assert [id for id, _ in sim.bills] == ["a", "a"]
    assert [(await http.post("/predictions/a/cancel")).status_code for _ in range(2)] == [200, 404]


async def test_a_call_without_prefer_blocks(cog):
    _, http, _ = cog
    reply = await http.post("/predictions", json={"input": {"sim": {"shape": "text"}}}, headers={"Prefer": ""})
    assert (reply.status_code, reply.json()["output"]) == (200, "A simulated answer.")


async def test_version_0_16(cog, receiver):
    sim, _, put = cog
    sim.faults.cog_0_16 = True
    assert (await put("a")).json()["status"] == "processing"
    assert (await put("b")).json() == {"detail": "Already running a prediction"}
    await sim.finish("a", "upload_refused")
    ends = [(body["status"], body["output"], "error" in body) for body in receiver.bodies]
    assert ends == [("failed", None, True), ("failed", None, True), ("succeeded", None, True)]
