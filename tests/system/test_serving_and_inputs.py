import asyncio
import os
from functools import partial

import pytest

from jobrelay.adapters.input_files import INLINE_BYTES_MAX
from jobrelay.client import ApiError, Client, calls
from jobrelay.sim.runpod import RunpodSim
from tests.support.relay import MODEL, without
from tests.support.values import image
from tests.support.waiting import eventually


async def upload(relay, content, key=None, **headers):
    answer = await relay.http.post(
        "/v1/files", content=content, headers=headers | ({"Idempotency-Key": key} if key else {})
    )
    return answer.status_code, answer.json()


async def test_ranges_etags_and_head(idle_relay_on_each_store):
    relay = idle_relay_on_each_store
    await relay.start(["api"])
    content = os.urandom(3_000_000)
    _, asset = await upload(relay, content)
    etag = f'"{asset["sha256"]}"'
    for headers, status, body in [
        ({}, 200, content),
        ({"Range": "bytes=10-19"}, 206, content[10:20]),
        ({"Range": "bytes=5-"}, 206, content[5:]),
        ({"Range": "bytes=-7"}, 206, content[-7:]),
        ({"Range": "bytes=2999999-9999999"}, 206, content[-1:]),
        ({"Range": "bytes=3000000-"}, 416, b""),
        ({"Range": "bytes=-0"}, 416, b""),
        ({"Range": "bytes=0-1,5-6"}, 200, content),
        ({"Range": "bytes=0-1", "If-Range": '"older"'}, 200, content),
        ({"Range": "bytes=0-1", "If-Range": etag}, 206, content[:2]),
        ({"If-None-Match": f'"x", W/{etag}'}, 304, b""),
    ]:
        answer = await relay.http.get(asset["url"], headers=headers)
        assert (answer.status_code, answer.content == body) == (status, True), headers
    assert (await relay.http.get(asset["url"], headers={"Range": "bytes=-7"})).headers[
        "content-range"
    ] == "bytes 2999993-2999999/3000000"
    head = await relay.http.head(asset["url"])
    assert (head.content, head.headers["content-length"], head.headers["etag"]) == (b"", "3000000", etag)
    assert (await relay.http.get((await upload(relay, b""))[1]["url"])).content == b""


async def test_stored_pages_cannot_run_on_our_origin(idle_relay):
    relay = idle_relay
    await relay.start(["api"])
    for content, declared, media_type in [
        (b"<html><script>alert(1)</script>", "text/plain", "text/html"),
        (b'<?xml version="1.0"?><svg onload="alert(1)"/>', "image/png", "image/svg+xml"),
        (b"x <script>alert(1)</script>", "application/xhtml+xml", "application/xhtml+xml"),
    ]:
        _, asset = await upload(relay, content, **{"Content-Type": declared})
        headers = (await relay.http.get(asset["url"])).headers
        assert headers["content-type"] == media_type and headers["content-disposition"].startswith("attachment")
        assert (
            headers["content-security-policy"].startswith("sandbox;") and headers["x-content-type-options"] == "nosniff"
        )


async def test_links_need_no_key_expire_and_can_be_revoked(idle_relay):
    relay = idle_relay
    await relay.start(["api"])
    (_, asset), (_, other), anyone = await upload(relay, b"one"), await upload(relay, b"two"), relay.http_with(None)
    lasting, brief = [(await relay.client.send(calls.link(asset["asset_id"], seconds))).url for seconds in (600, 1)]
    expiry = lasting.split(".")[-3]

    assert ((await anyone.get(lasting)).content, (await anyone.get(asset["url"])).status_code) == (b"one", 401)
    for forged in (lasting.replace(asset["asset_id"], other["asset_id"]), lasting.replace(expiry, "9" * 10)):
        assert (await anyone.get(forged)).json()["code"] == "link_invalid"

    async def expired():
        return (await anyone.get(brief)).status_code == 410

    await eventually(expired)
    await relay.http.delete(f"{asset['url']}/link")
    fresh = (await relay.http.post(f"{asset['url']}/link")).json()["url"]
    assert [(await anyone.get(url)).status_code for url in (lasting, fresh)] == [404, 200]


async def test_a_subscribers_key_reads_every_tenant_and_changes_nothing(relay):
    job = await relay.run(client=relay.client_with(await relay.new_key("alice")))
    (key,) = (await relay.command("keys", "create", "--tenant", "indexer", "--subscriber")).stdout.split()
    reader, bob, path = relay.http_with(key), relay.http_with(await relay.new_key("bob")), f"/v1/jobs/{job.job_id}"

    assert [
        (await reader.get(it)).status_code for it in (path, job.output[0], "/v1/callback-secret", "/v1/providers")
    ] == [200, 200, 403, 403]
    for method, target in [
        ("DELETE", path),
        ("POST", f"{job.output[0]}/link"),
        ("DELETE", f"{job.output[0]}/link"),
        ("DELETE", job.output[0]),
    ]:
        assert [(await who.request(method, target)).status_code for who in (reader, bob)] == [403, 404]
    assert (await reader.post("/v1/jobs", json={})).json()["code"] == "key_read_only"
    assert (await bob.post("/v1/erasures", json={"tenant": "alice"})).status_code == 403


async def test_a_retried_upload_returns_the_same_asset(idle_relay_on_each_store):
    relay = idle_relay_on_each_store
    relay.configure({"limits.file_bytes_max": 1_000_000})
    await relay.start(["api", "sweeper"])
    png = image("PNG")
    answers = [*await asyncio.gather(*(upload(relay, png, "k") for _ in range(5))), await upload(relay, png, "k")]

    asset = answers[0][1]
    assert sorted(status for status, _ in answers) == [200] * 5 + [201] and all(it == asset for _, it in answers)
    assert (asset["content_type"], asset["size"]) == ("image/png", len(png))
    for refused, code in [
        (upload(relay, b"other", "k"), "key_conflict"),
        (upload(relay, bytes(1_000_001)), "file_too_large"),
        (upload(relay, b"--", **{"Content-Type": "multipart/form-data; boundary=x"}), "multipart_not_taken"),
    ]:
        assert (await refused)[1]["code"] == code

    async def one_object():
        return await relay.objects() == [asset["key"]]

    await eventually(one_object)


async def test_the_parts_of_a_killed_upload_are_swept(idle_relay_on_each_store):
    relay = idle_relay_on_each_store
    node = await relay.spawn(["api"])

    async def endless():
        yield os.urandom(20_000_000)
        await asyncio.Future()

    uploading = asyncio.create_task(upload(relay, endless()))
    await eventually(relay.unfinished)
    node.kill()
    uploading.cancel()
    await relay.sql("UPDATE garbage SET due_at = now()")  # Its lease, run out.
    await relay.start(["sweeper"])

    async def swept():
        return not await relay.unfinished()

    await eventually(swept)


async def test_a_provider_gets_files_as_links_and_an_output_feeds_the_next_job(relay, tmp_path):
    (tmp_path / "in.webp").write_bytes(image("WEBP"))
    uploaded = await relay.client.upload(tmp_path / "in.webp", "k")
    (output,) = (await relay.run()).output_assets
    relay.sim.faults.update({"lost_create_reply": 1, "echo_webhook": False})
    job_input = {"images": [{"$asset": uploaded.asset_id}, {"mask": {"$asset": output.asset_id}}], "seed": 10**22}
    job = await relay.ended(await relay.client.submit("replicate", MODEL, job_input, key="edit"))

    sent = relay.sim.bills[1][1]
    first, second = sent["images"][0], sent["images"][1]["mask"]
    assert (job.state, sent["seed"], first[-5:], second[-4:]) == ("completed", 10**22, ".webp", ".png")
    assert (await relay.http_with(None).get(first)).content == image("WEBP")
    signature = first.split("/")[-2].rpartition(".")[2].encode()
    logged = b"".join(record.value() for record in await relay.records("provider-events"))
    assert uploaded.asset_id.encode() in logged and signature not in logged

    await relay.client.send(calls.erase_upload(uploaded.asset_id))
    assert (await relay.client.submit("replicate", MODEL, job_input, key="edit")).job_id == job.job_id


async def test_a_job_whose_files_are_out_of_reach_is_refused_unpaid(idle_relay):
    relay = idle_relay
    await relay.start(without("submitter"))
    reference = {"$asset": (await upload(relay, b"text"))[1]["asset_id"]}

    async def code_for(job_input, client=relay.client):
        with pytest.raises(ApiError) as refusal:
            await client.submit("replicate", MODEL, job_input, key="refused")
        return refusal.value.code

    assert await code_for({"file": reference}, relay.client_with(await relay.new_key("bob"))) == "asset_not_found"
    assert await code_for({"file": {"$asset": 7}}) == "invalid_request"
    waiting = await relay.client.submit("replicate", MODEL, {"file": reference}, key="waiting")
    await relay.client.send(calls.erase_upload(reference["$asset"]))
    await relay.restart()
    assert "no such file" in (await relay.ended(waiting)).error.message

    # Runpod stores no files, and this one is too large to go inside an input.
    runpod = await relay.add_account("runpod", RunpodSim())
    await relay.restart({"public_url": None})
    earlier = await relay.run({"file_bytes": INLINE_BYTES_MAX + 1})
    submit = partial(relay.client.submit, "runpod", runpod.model)
    with pytest.raises(ApiError) as refusal:
        await submit({"file": {"$asset": earlier.output_assets[0].asset_id}}, key="large")
    chained = await submit({"file": {"$after": "$.output[0]"}}, key="chained", after=earlier.job_id)
    assert "could not fetch" in (await relay.ended(chained)).error.message
    assert (refusal.value.code, runpod.calls) == ("asset_unreachable", [])


async def test_the_blocking_client(relay, tmp_path):
    def use():
        with Client(relay.url, relay.api_key) as client:
            job = client.wait(client.submit("replicate", MODEL, {"prompt": "a fox"}, key="k").job_id)
            saved = client.download(job.output_assets[0], tmp_path / "fox.png")
            again = client.upload(saved)
            held = client.submit("replicate", MODEL, {"sim": {"hold": True}}, key="held")
            with pytest.raises(TimeoutError, match="still"):
                client.wait(held.job_id, timeout=0.2)
            client.cancel(held.job_id)
            return job, again, client.wait(held.job_id)

    job, again, canceled = await asyncio.to_thread(use)
    assert (again.sha256, canceled.state) == (job.output_assets[0].sha256, "canceled")
