"""Copying files, on both stores."""

import asyncio
import base64
import hashlib

import pytest
from aiohttp import web

from tests.support.endpoint import Endpoint
from tests.support.relay import DISTANT, MODEL, without
from tests.support.values import image
from tests.support.waiting import eventually


def sha256(content):
    return hashlib.sha256(content).hexdigest()


@pytest.fixture
def relay(relay_on_each_store):
    return relay_on_each_store


@pytest.fixture
def idle(idle_relay_on_each_store):
    return idle_relay_on_each_store


async def test_our_links_outlive_the_providers_and_a_lost_output_is_explicit(idle):
    await idle.start(without("finalizer"))
    lost = await idle.when(await idle.submit(), lambda it: it.waiting.on == "files")
    idle.sim.expire(lost.provider_job_id)
    await idle.start(["finalizer"])
    lost, kept = await idle.assert_promises([lost, await idle.submit()])
    idle.sim.expire(kept.provider_job_id)

    assert (lost.state, lost.error.code, lost.output) == ("failed", "output_expired", [None])
    assert sha256((await idle.http.get(kept.output[0])).content) == kept.output_assets[0].sha256


FAIL_NEXT_COPY_LEASE = """
CREATE SEQUENCE tries;
CREATE FUNCTION fail_once() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    IF nextval('tries') = 1 THEN
        PERFORM pg_advisory_xact_lock(1);
        RAISE lock_not_available;
    END IF;
    RETURN NEW;
END $$;
CREATE TRIGGER fail_once BEFORE INSERT ON tasks FOR EACH ROW WHEN (NEW.kind = 'copy') EXECUTE FUNCTION fail_once()
"""


async def test_a_download_starts_while_its_end_commits_and_stores_nothing_if_that_fails(idle_relay):
    relay = idle_relay
    await relay.start()
    first = await relay.run()  # From now on the finalizer has no backlog.
    before = await relay.objects(), len(relay.calls("download"))
    await relay.sql(FAIL_NEXT_COPY_LEASE)
    async with relay.holding_locks("SELECT pg_advisory_xact_lock(1)"):
        second = await relay.submit()
        await eventually(lambda: len(relay.calls("download")) > before[1])
        assert await relay.objects() == before[0]

    assert [job.state for job in await relay.assert_promises([first, second])] == ["completed"] * 2


async def test_inline_files_are_stored_and_stay_off_the_topic(relay):
    webp, png = image("WEBP", 1000), image("PNG")
    output = {
        "uri": f"data:application/octet-stream;base64,{base64.b64encode(webp).decode()}",
        "bare": base64.encodebytes(png).decode(),
        "note": "data:text/csv,a%2Cb",
    }
    job = await relay.run({"output": output})
    big = await relay.run({"shape": "data_uri", "file_bytes": 15_000_000})

    stored = [(asset.content_type, asset.sha256) for asset in job.output_assets]
    assert len(webp) > 3_000_000
    assert stored == [("image/webp", sha256(webp)), ("image/png", sha256(png)), ("text/csv", sha256(b"a,b"))]
    assert job.output == dict(zip(output, (asset.url for asset in job.output_assets), strict=True))
    assert [asset.sha256 for asset in big.output_assets] == relay.sim.predictions[big.provider_job_id].file_sha256s
    await relay.completions(2)
    assert max(len(record.value()) for record in await relay.records("completions")) < 3000


async def test_the_type_comes_from_the_bytes_and_an_error_page_is_no_image(relay):
    jpeg, broken = image("JPEG"), True

    async def serve(request):
        body = b"<!DOCTYPE html><h1>Try later</h1>" if broken and "page" in request.path else jpeg
        return web.Response(body=body, content_type="image/png")

    async with Endpoint(serve) as host:
        mislabelled = await relay.run({"output": f'{host.url}/..%2F..%2Fout%0D%0A".png'})
        page = await relay.when(
            await relay.submit({"output": f"{host.url}/page.png"}), lambda it: it.waiting.last_error
        )
        assert "web page" in page.waiting.last_error and len(await relay.objects()) == 1
        broken = False
        assert (await relay.ended(page)).output_assets[0].sha256 == sha256(jpeg)

    (asset,) = mislabelled.output_assets
    headers = (await relay.http.get(asset.url)).headers
    assert (asset.content_type, headers["content-type"]) == ("image/jpeg", "image/jpeg")
    assert "out" not in asset.key and headers["content-disposition"] == 'inline; filename="out_.jpg"'


async def test_every_shape_keeps_its_form_and_order(relay):
    shapes = ["file", "list", "object", "nested", "data_uri", "text", "tokens"]
    jobs = await relay.assert_promises([await relay.submit({"shape": shape, "files": 3}) for shape in shapes])
    assert [type(job.output) for job in jobs] == [str, list, dict, list, list, str, list]
    assert [len(job.output_assets) for job in jobs] == [1, 3, 3, 3, 3, 0, 0]
    assert relay.sim.url not in str(jobs) and jobs[1].output == [asset.url for asset in jobs[1].output_assets]


@pytest.mark.parametrize("ranges", [True, False])
async def test_a_broken_download_is_resumed_or_repeated(relay, ranges):
    relay.sim.faults.update({"fail_next": {"download": [0, 0]}, "range_requests": ranges})
    (job,) = await relay.assert_promises([await relay.submit({"file_bytes": 929_531})])
    assert (job.state, job.output_assets[0].size) == ("completed", 929_531)
    assert [call[2] for call in relay.calls("download")] == ([200, 206, 206] if ranges else [200] * 3)


async def test_a_kill_between_copy_and_commit_leaves_one_file_and_one_event(idle):
    idle.configure({"timing.lease_seconds": None})
    await idle.start(without("finalizer"))
    worker = await idle.spawn(["finalizer"])
    idle.sim.faults.stalled_file = 1
    job = await idle.submit()
    await eventually(lambda: idle.calls("download"))

    async with idle.holding_locks("SELECT FROM jobs FOR UPDATE"):
        idle.sim.faults.stalled_file = 0
        (orphan,) = await eventually(idle.objects)
        worker.kill()
    await idle.end_leases()
    await worker.start()
    (job,) = await idle.assert_promises([job])
    assert await idle.objects() == [job.output_assets[0].key] != [orphan]


async def test_no_key_follows_a_status_url_or_a_redirect(relay):
    async def serve(request):
        if request.path == "/away":
            raise web.HTTPFound(f"{host.other_url}/file")
        if request.path == "/near":
            raise web.HTTPFound("/file")
        return web.Response(body=image("PNG"))

    async with Endpoint(serve) as host:
        assert (await relay.run({"output": f"{host.url}/near"})).state == "completed"
        job = await relay.held({"output": f"{host.url}/away"})
        await relay.sim.finish(webhook=False)
        await relay.sim.send_webhook(job.provider_job_id, output=None, urls={"get": f"{host.other_url}/status"})
        assert "localhost" in (await relay.review("host_not_allowed")).detail

    assert {path for path, _, _ in host.requests} == {"/near", "/file", "/away"}
    assert not any("Authorization" in headers or "localhost" in headers["Host"] for _, headers, _ in host.requests)


@pytest.mark.parametrize("file_bytes", [100_000, pytest.param(20_000_000, marks=pytest.mark.long)])
async def test_a_finalizer_that_resumes_past_its_lease_changes_nothing(idle, file_bytes):
    idle.configure({"timing.lease_seconds": None})
    await idle.start(without("finalizer"))
    first = await idle.spawn(["finalizer"])
    idle.sim.faults.stalled_file = 1
    job = await idle.submit({"file_bytes": file_bytes})
    await eventually(lambda: idle.calls("download"))
    await asyncio.sleep(0.3)  # For the first half to reach the store.
    first.pause()
    await idle.end_leases()

    idle.sim.faults.stalled_file = 0
    await idle.start(["finalizer"])
    (job,) = await idle.assert_promises([job])
    await eventually(idle.nothing_unfinished)
    first.resume()
    assert await first.terminate() == 0  # It finishes its copy before it exits.

    assert await idle.assert_promises([job]) == [job]
    assert len(await idle.objects()) == 1 and len(idle.calls("download")) >= 2


async def test_a_job_completes_after_the_store_was_down_past_its_deadline(idle, s3_server):
    idle.configure({"timing.copy_stalled_seconds": 1, "timing.end_grace_seconds": 120})
    await idle.start()
    job = await idle.held(deadline_seconds=DISTANT)
    store, away = idle.folder / "store", idle.folder / "away"
    on_s3 = idle.settings.storage.endpoint
    await asyncio.to_thread(s3_server.kill) if on_s3 else store.rename(away)
    try:
        await idle.sim.finish()
        await eventually(lambda: idle.sql("SELECT FROM jobs WHERE latch IS NOT NULL"))
        await idle.reach_deadline(job)
        await idle.review("stalled_copy")
        assert await idle.sql("SELECT deadline_at < now(), finished_at FROM jobs") == [(True, None)]
    finally:
        await asyncio.to_thread(s3_server.start) if on_s3 else away.rename(store)
    assert ((await idle.assert_promises([job]))[0].state, await idle.reviews()) == ("completed", [])


@pytest.mark.timeout(900)
@pytest.mark.parametrize("size", [300_000_000, pytest.param(5_000_000_000, marks=pytest.mark.long)])
async def test_a_huge_file_is_copied_and_served_in_flat_memory(idle, size):
    idle.configure({"timing.lease_seconds": None})
    node = await idle.spawn()
    await idle.run()
    before = peak = node.usage.memory_info().rss

    async def watch():
        nonlocal peak
        while True:
            peak = max(peak, node.usage.memory_info().rss)
            await asyncio.sleep(0.02)

    watching = asyncio.create_task(watch())
    job = await idle.ended(await idle.client.submit("replicate", MODEL, {"sim": {"file_bytes": size}}, key="big"), 600)
    (asset,), digest = job.output_assets, hashlib.sha256()
    async with idle.http.stream("GET", asset.url) as response:
        async for chunk in response.aiter_raw():
            digest.update(chunk)
    watching.cancel()
    await idle.store().delete([asset.key])

    print(f"{size} bytes took {(peak - before) / 1e6:.0f} MB of extra memory")
    assert (asset.size, asset.sha256) == (size, digest.hexdigest())
    assert peak - before < 100_000_000
