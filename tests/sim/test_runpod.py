"""Runpod's outputs and webhooks."""

import base64
import hashlib

from jobrelay.sim.runpod import RunpodSim


async def test_progress_inline_files_an_empty_webhook_and_retention(serve, receiver):
    sim, http = await serve(RunpodSim())
    input = sim.job_input({"hold": True, "progress": "Step 1 of 2", "shape": "base64"})
    id = (await http.post("/mine/run", json={"input": input, "webhook": receiver.url})).json()["id"]
    await sim.start(id)
    assert (await http.get(f"/mine/status/{id}")).json()["output"] == "Step 1 of 2"
    assert (await http.get(f"/another/status/{id}")).status_code == 404
    await sim.finish()
    status = (await http.get(f"/mine/status/{id}")).json()
    assert receiver.bodies == [status | {"input": input, "webhook": receiver.url}]
    [image] = status["output"]["images"]
    assert [hashlib.sha256(base64.b64decode(image["data"])).hexdigest()] == sim.file_sha256s(id)
    sim.faults.empty_webhook = True
    await sim.send_webhook(id)
    assert receiver.received[1].body == b""
    sim.expire(id)
    assert (await http.get(f"/mine/status/{id}")).status_code == 404
