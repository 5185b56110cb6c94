import asyncio
import gzip
import sys

import pytest
from aiohttp import web

from jobrelay.client import ApiError, calls
from jobrelay.ledger.leases import claim_tasks
from tests.support.endpoint import Endpoint
from tests.support.relay import without
from tests.support.values import image
from tests.support.waiting import eventually

PNG = image("PNG")
SCANNER = """
import os, sys
content = sys.stdin.buffer.read()
print("stream: Test-Signature FOUND")
sys.exit(2 if os.path.exists(sys.argv[1]) or "JOBRELAY_SECRET_KEY" in os.environ else b"VIRUS" in content)
"""


async def serve_png(request):
    return web.Response(body=PNG)


@pytest.mark.parametrize("way_out", ["allow", "dismiss", "fail"])
async def test_a_file_on_another_host_waits_in_review(relay, way_out):
    async with Endpoint(serve_png) as host:
        output = [f"{host.url}/a", f"{host.other_url}/b.png", f"see {host.other_url}/c"]
        job = await relay.submit({"output": output})
        review = await relay.review("host_not_allowed")
        assert "providers.replicate.asset_hosts" in review.detail
        assert [path for path, _, _ in host.requests] == ["/a"]
        if way_out == "allow":
            await relay.restart({"providers.replicate.asset_hosts": "127.0.0.1,localhost"})
        else:
            await relay.resolve(review, way_out)
        job = await relay.ended(job)

    urls = [asset.url for asset in job.output_assets]
    expected = {"allow": (2, "completed"), "dismiss": (1, "completed"), "fail": (1, "failed")}[way_out]
    assert (len(urls), job.state) == expected and await relay.reviews() == []
    second = {"allow": urls[-1], "dismiss": output[1], "fail": None}[way_out]
    assert job.output == [urls[0], second, output[2]]
    assert (output[1] in job.links_left) == (way_out == "dismiss")


async def test_a_wildcard_never_reaches_a_private_address(idle_relay):
    relay = idle_relay
    relay.configure({"providers.replicate.asset_hosts": "*"})
    await relay.start()
    async with Endpoint(serve_png) as host:
        for name in ("127.0.0.1", "localhost", "[::ffff:127.0.0.1]"):
            job = await relay.submit({"output": f"http://{name}:{host.port}/a.png"})
            job = await relay.when(job, lambda it: it.waiting.on == "review")
            assert "private address" in job.waiting.last_error
    assert host.requests == []


async def test_limits_and_checks_refuse_a_file_and_leave_nothing(idle_relay):
    relay = idle_relay
    limits = {"limits.file_bytes_max": 50_000_000, "files.allowed_types": "image/*"}
    relay.configure(limits)
    await relay.start()

    async def serve(request):
        if request.path == "/endless":
            response = web.StreamResponse()
            await response.prepare(request)
            for _ in range(100):
                await response.write(PNG * 100)
            return response
        body = {"/bomb": PNG + bytes(40_000_000), "/zipped": PNG, "/pdf": b"%PDF-1.7"}[request.path]
        return web.Response(body=gzip.compress(body), headers={"Content-Encoding": "gzip"})

    async with Endpoint(serve) as host:
        for script, cause in [
            ({"file_bytes": 50_000_001}, "limits.file_bytes_max"),
            ({"output": f"{host.url}/endless"}, "limits.file_bytes_max"),
            ({"output": f"{host.url}/bomb"}, "200 times its size"),
            ({"output": f"{host.url}/pdf"}, "application/pdf, which is not among"),
        ]:
            job = await relay.run(script)
            assert (job.state, job.error.code) == ("failed", "output_rejected") and cause in job.error.message
        (asset,) = (await relay.run({"output": f"{host.url}/zipped"})).output_assets

    async def only_that_file():
        return await relay.objects() == [asset.key]

    await eventually(only_that_file)
    assert (await relay.http.get(asset.url)).content == PNG and await relay.unfinished() == []


async def test_the_scan_hook_passes_refuses_or_holds_a_file(idle_relay):
    relay = idle_relay
    script, broken = relay.folder / "scan.py", relay.folder / "broken"
    script.write_text(SCANNER)
    relay.configure({"files.scan_command": f"{sys.executable} {script} {broken}", "timing.lease_seconds": None})
    await relay.spawn()

    infected = await relay.run({"output": "data:text/plain,a%20VIRUS"})
    assert infected.error.code == "output_rejected" and "Test-Signature FOUND" in infected.error.message
    assert (await relay.http.post("/v1/files", content=b"VIRUS")).json()["code"] == "file_refused"
    broken.touch()
    job = await relay.when(await relay.submit({"file_bytes": 3_000_000}), lambda it: it.waiting.last_error)
    assert "exit code 2" in job.waiting.last_error and await relay.objects() == []
    broken.unlink()
    assert (await relay.assert_promises([infected, job]))[1].state == "completed"


async def test_an_expired_link_is_renewed_by_a_status_read(relay):
    async def refuse(request):
        return web.Response(status=403)

    job = await relay.held()
    await relay.sim.finish(webhook=False)
    async with Endpoint(refuse) as host:
        await relay.sim.send_webhook(job.provider_job_id, output=[f"{host.url}/old"])
        (job,) = await relay.assert_promises([job])
    assert (job.state, len(host.requests), len(relay.calls("read"))) == ("completed", 1, 1)


async def test_a_failed_job_keeps_the_files_that_are_left(relay):
    async def serve(request):
        return web.Response(body=PNG, status=404 if request.path == "/gone" else 200)

    async with Endpoint(serve) as host:
        job = await relay.run({"status": "failed", "output": [f"{host.url}/gone", f"{host.url}/here"]})
    assert (job.error.code, job.output) == ("provider_failed", [None, job.output_assets[0].url])


async def test_stalled_downloads_hold_up_no_other(relay):
    async def stall(request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(PNG * (100 if "large" in request.path else 1))
        await asyncio.Future()

    async with Endpoint(stall) as host:
        stalled = await relay.submit_many(20, {"output": f"{host.url}/large"})
        stalled += await relay.submit_many(150, {"output": f"{host.url}/small"})
        await eventually(lambda: len(host.requests) == len(stalled))
        assert (await relay.ended(await relay.submit({"file_bytes": 3_000_000}), 20)).state == "completed"


async def test_files_nearest_to_expiry_are_claimed_first(idle_relay):
    relay = idle_relay
    await relay.start(without("finalizer"))
    jobs = [await relay.held() for _ in range(5)]
    for job in reversed(jobs):
        await relay.sim.finish(job.provider_job_id)
        await relay.when(job, lambda it: it.waiting.on == "files")

    ledger = relay.nodes[0].process.ledger
    claimed = [(await claim_tasks(ledger, "replicate", "copy", 1)).leased[0].job_id for _ in jobs]
    assert claimed == [job.job_id for job in jobs]


async def test_an_output_too_big_for_an_event_goes_by_reference(relay):
    job = await relay.run({"output": {"text": "word " * 400_000, "file": "data:text/plain,hello"}})
    (event,) = await relay.completions()
    assert (job.output, event["data"]["output_url"]) == (None, job.output_url)
    document = (await relay.http.get(job.output_url)).json()
    assert document == {"text": "word " * 400_000, "file": job.output_assets[0].url}
    with pytest.raises(ApiError, match="Erase the job"):
        await relay.client.send(calls.erase_upload(job.output_assets[0].asset_id))
