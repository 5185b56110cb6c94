"""fal's own client against the simulator, and the traps that the client steps around."""

import asyncio
import base64
import hashlib
from contextlib import suppress

import fal_client
import pytest
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from jobrelay.sim.fal import FalSim


@pytest.fixture
async def fal(serve):
    return await serve(FalSim(run_seconds=0, api_key="k"), {"Authorization": "Key k"})


async def submit(fal, hook=None, **script):
    sim, http = fal
    params = {"fal_webhook": hook} if hook else {}
    return (await http.post(f"/{sim.model}", json=sim.job_input(script), params=params)).json()


async def test_the_official_client(fal, monkeypatch):
    sim, _ = fal
    monkeypatch.setattr(fal_client.client, "QUEUE_URL_FORMAT", f"{sim.url}/")
    sdk = fal_client.SyncClient(key="k")
    job = await asyncio.to_thread(sdk.submit, sim.model, sim.job_input({"hold": "starting"}))
    assert await asyncio.to_thread(job.status) == fal_client.Queued(position=0)
    await sim.start(job.request_id)
    running = await asyncio.to_thread(sdk.status, sim.model, job.request_id, with_logs=True)
    assert isinstance(running, fal_client.InProgress)
    assert running.logs[0]["message"].startswith("Simulated")
    await sim.finish()
    [image] = (await asyncio.to_thread(job.get))["images"]
    assert image["url"] == f"{sim.url}/files/{job.request_id}/out-0.png"

    held = await asyncio.to_thread(sdk.submit, sim.model, sim.job_input({"hold": True}))
    await asyncio.to_thread(held.cancel)
    with pytest.raises(fal_client.FalClientHTTPError) as refusal:
        await asyncio.to_thread(held.get)
    assert (refusal.value.status_code, len(sim.bills)) == (499, 2)


@pytest.mark.parametrize(("end", "code"), [("succeeded", 200), ("failed", 500), ("invalid_input", 422)])
async def test_only_the_result_call_tells_the_outcome(fal, end, code):
    sim, http = fal
    job = await submit(fal, hold=True)
    assert [(await http.get(job[url])).status_code for url in ("status_url", "response_url")] == [202, 400]
    assert (await http.get(f"/{sim.model}/requests/{job['request_id']}/status")).status_code == 405
    await sim.finish(status=end)
    assert (await http.get(job["status_url"])).json()["status"] == "COMPLETED"
    assert (await http.get(job["response_url"])).status_code == code
    assert (await http.put(job["cancel_url"])).json() == {"status": "ALREADY_COMPLETED"}
    sim.expire(job["request_id"])
    assert (await http.get(job["response_url"])).status_code == 404


async def test_a_running_job_may_outlive_its_cancel_and_return_no_json(fal, receiver):
    sim, http = fal
    sim.faults.slow_cancel = True
    job = await submit(fal, receiver.url, hold=True, shape="raw")
    await sim.start(job["request_id"])
    assert (await http.put(job["cancel_url"])).status_code == 202
    await sim.finish()
    [body] = receiver.bodies
    assert (body["status"], body["payload"], "payload_error" in body) == ("OK", None, True)
    result = await http.get(job["response_url"])
    assert [hashlib.sha256(result.content).hexdigest()] == sim.file_sha256s(job["request_id"])


async def test_webhooks_verify_with_the_published_keys(fal, receiver):
    sim, http = fal
    id = (await submit(fal, receiver.url, hold=True))["request_id"]

    async def verifies(keys, forgery=None):
        await sim.send_webhook(id, "succeeded", forgery=forgery)
        headers, body = receiver.received[-1]
        fields = [headers[f"X-Fal-Webhook-{name}"] for name in ("Request-Id", "User-Id", "Timestamp")]
        message = "\n".join([*fields, hashlib.sha256(body).hexdigest()]).encode()
        for key in keys:
            with suppress(InvalidSignature):
                public = Ed25519PublicKey.from_public_bytes(base64.urlsafe_b64decode(key["x"] + "="))
                public.verify(bytes.fromhex(headers["X-Fal-Webhook-Signature"]), message)
                return True
        return False

    keys_url = sim.account()["keys_url"]
    keys = (await http.get(keys_url)).json()["keys"]
    assert [await verifies(keys, forgery) for forgery in (None, "wrong_key", "altered_body")] == [True, False, False]
    sim.rotate_keys()
    assert not await verifies(keys)
    assert await verifies((await http.get(keys_url)).json()["keys"])
    sim.faults.keys_down = True
    assert (await http.get(keys_url)).status_code == 503


async def test_history_and_a_locked_account(fal):
    sim, http = fal
    ids = [(await submit(fal, hold=True))["request_id"] for _ in range(3)]
    url, query = sim.account()["history_url"], {"endpoint_id": sim.model, "expand": "payloads", "limit": 2}
    first = (await http.get(url, params=query)).json()
    second = (await http.get(url, params=query | {"cursor": first["next_cursor"]})).json()
    assert [(item["request_id"], item["json_input"]) for item in first["items"] + second["items"]] == sim.bills[::-1]
    assert (first["has_more"], second["has_more"]) == (True, False)
    sim.faults.update({"list_has_unfinished": False, "account_status": 403})
    await sim.finish(ids[1])
    assert [item["request_id"] for item in (await http.get(url, params=query)).json()["items"]] == [ids[1]]
    assert await submit(fal) == {"detail": "This account is locked."}
