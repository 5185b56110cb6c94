"""Each file is copied and settled by itself, and a retry fetches before it pays."""

import asyncio
import time
from collections import Counter
from types import SimpleNamespace

import pytest
from aiohttp import web

from jobrelay.adapters.registry import open_adapters
from jobrelay.client import calls
from jobrelay.lifecycle.rules import copying, tracking
from jobrelay.net.http import HostRefused
from tests.support.endpoint import Endpoint
from tests.support.relay import MODEL, without
from tests.support.values import image
from tests.support.waiting import eventually

PNG = image("PNG")


class FileHost(Endpoint):
    """Serves a PNG at every path, but for those in `statuses` and those that start with /trickle."""

    def __init__(self):
        self.statuses = {}

        async def serve(request):
            if not request.path.startswith("/trickle"):
                return web.Response(body=PNG, status=self.statuses.get(request.path, 200))
            response = web.StreamResponse()
            await response.prepare(request)
            for _ in range(1000):
                await response.write(b"\0")
                await asyncio.sleep(0.2)
            return response

        super().__init__(serve)

    def links(self, *names):
        return [f"{self.url}/{name}" for name in names]

    @property
    def counts(self):
        return Counter(path for path, _, _ in self.requests)


@pytest.fixture
async def host():
    async with FileHost() as host:
        yield host


async def retry(relay, job):
    return await relay.client.send(calls.steer(job.job_id, "retry"))


async def holds_only_the_files_of(relay, *jobs):
    async def is_clean():
        return await relay.objects() == sorted(asset.key for job in jobs for asset in job.output_assets)

    await eventually(is_clean)


async def test_one_missing_file_costs_no_other_and_each_is_fetched_once(relay, host):
    host.statuses["/4.png"] = 404
    job = await relay.run({"output": {"text": "Ten foxes.", "images": host.links(*(f"{n}.png" for n in range(10)))}})

    urls = [asset.url for asset in job.output_assets]
    assert (job.state, job.output) == ("completed", {"text": "Ten foxes.", "images": [*urls[:4], None, *urls[4:]]})
    assert [(file.path, file.code) for file in job.files_lost] == [("$.images[4]", "output_expired")]
    assert [path for path, count in host.counts.items() if count != 1] == ["/4.png"]
    assert (await relay.completions())[0]["data"]["files_lost"][0]["path"] == "$.images[4]"
    await holds_only_the_files_of(relay, job)

    follower = await relay.client.submit(
        "replicate", MODEL, {"image": {"$after": "$.output.images[4]"}}, key="next", after=job.job_id
    )
    assert (await relay.ended(follower)).error.code == "earlier_job_failed" and len(relay.sim.bills) == 1


async def test_a_refused_file_and_those_past_the_limit_cost_no_other(idle_relay, host):
    idle_relay.configure({"limits.job_files_max": 3, "files.allowed_types": "image/*"})
    await idle_relay.start()
    job = await idle_relay.run({"output": [*host.links("a"), "data:text/plain,hello", *host.links("b", "c", "d")]})

    first, second = (asset.url for asset in job.output_assets)
    assert (job.state, job.output) == ("completed", [first, None, second, None, None])
    assert [(file.path, file.code) for file in job.files_lost] == [(it, "output_rejected") for it in ("$[1]", "$[3]")]
    assert "and 1 after it are past limits.job_files_max" in job.files_lost[1].message


async def test_a_retry_fetches_first_and_pays_only_for_what_is_gone(relay, host):
    host.statuses = {"/back.png": 404, "/gone.png": 404}
    back, gone = await relay.all_ended(
        [await relay.submit({"output": it}) for it in host.links("back.png", "gone.png")]
    )
    assert (back.error.code, gone.error.code, len(relay.sim.bills)) == ("output_expired", "output_expired", 2)

    del host.statuses["/back.png"]
    relay.sim.expire(back.provider_job_id)  # Its record no longer shows the link, which still works.
    again = await relay.ended(await retry(relay, back))
    assert (again.state, again.provider_job_id, len(relay.sim.bills)) == ("completed", back.provider_job_id, 2)

    await relay.client.send(calls.steer_provider("replicate", "pause"))
    paid = await relay.when(await retry(relay, gone), lambda it: it.attempt == 2)
    host.statuses.clear()
    await relay.client.send(calls.steer_provider("replicate", "resume"))
    assert (await relay.ended(paid)).state == "completed" and len(relay.sim.bills) == 3
    await relay.command("audit")


async def test_a_killed_copy_goes_on_from_its_recorded_files(idle_relay, host, monkeypatch):
    relay = idle_relay
    relay.configure({"timing.lease_seconds": None})
    await relay.start(without("finalizer"))
    worker = await relay.spawn(["finalizer"])
    job = await relay.submit({"output": host.links("a.png", "b.png", "trickle.png")})

    async def both_recorded():
        return await relay.sql("SELECT json_array_length(copied -> 'files') FROM jobs") == [(2,)]

    await eventually(both_recorded)
    worker.kill()
    await relay.end_leases()
    # Only the clock of a download's pace is fast. A short call timeout would also end a read on a busy machine.
    monkeypatch.setattr("jobrelay.finalizer.download.time", SimpleNamespace(monotonic=lambda: time.monotonic() * 200))
    relay.configure({"timing.download_retry_seconds": 0.1})
    await relay.start(["finalizer"])
    job = await relay.ended(job)
    assert (host.counts["/a.png"], host.counts["/b.png"], len(job.output_assets)) == (1, 1, 2)
    assert "under 64 KiB" in job.files_lost[0].message
    await holds_only_the_files_of(relay, job)


async def test_trickling_downloads_of_big_outputs_hold_up_no_other(relay, host):
    text = "word " * 60_000
    await relay.submit_many(6, {"output": {"text": text, "file": f"{host.url}/trickle"}})
    await eventually(lambda: host.counts["/trickle"] == 6)
    job = await relay.ended(await relay.submit({"output": {"text": text, "file": f"{host.url}/a"}}), 30)
    assert (await relay.http.get(job.output_url)).json() == {"text": text, "file": job.output_assets[0].url}


async def test_one_tenant_cannot_fill_the_finalizer(idle_relay, host, monkeypatch):
    relay = idle_relay
    monkeypatch.setattr("jobrelay.workers.lease_loop.ACTIVE_MAX", 16)
    await relay.start()
    for job in await relay.submit_many(30, {"output": f"{host.url}/trickle"}):
        await relay.when(job, lambda it: it.waiting.on == "files")
    other = relay.client_with(await relay.new_key("other"))
    assert (await relay.ended(await relay.submit(client=other), 20)).state == "completed"


async def test_links_in_an_answer_are_never_fetched_and_names_are_kept(relay, host):
    tokens = ["See", " ", f"{host.other_url}/docs", " for", " more."]
    answer = await relay.run({"output": tokens})
    assert (answer.state, answer.output, answer.links_left, host.requests) == ("completed", tokens, (), [])

    note = f"The draft is at {host.url}/draft.png."
    job = await relay.run({"output": {"files": host.links("out/my song.png", "Größe.png"), "note": note}})
    assert [asset.name for asset in job.output_assets] == ["my song.png", "Größe.png"]
    assert (job.output["note"], job.links_left) == (note, (f"{host.url}/draft.png",))
    headers = [(await relay.http.get(asset.url)).headers["content-disposition"] for asset in job.output_assets]
    assert headers == ['inline; filename="my song.png"', "inline; filename*=UTF-8''Gr%C3%B6%C3%9Fe.png"]


async def test_an_upload_reaches_the_provider_under_its_name(relay):
    (relay.folder / "my style.safetensors").write_bytes(b"\x08\0\0\0\0\0\0\0{}      ")
    asset = await relay.client.upload(relay.folder / "my style.safetensors")
    await relay.ended(await relay.client.submit("replicate", MODEL, {"lora": {"$asset": asset.asset_id}}, key="k"))
    link = relay.sim.bills[0][1]["lora"]
    assert asset.name == "my style.safetensors" and "style" not in asset.key
    assert link.endswith("/my%20style.safetensors") and (await relay.http_with().get(link)).status_code == 200


async def test_by_default_any_https_host_is_allowed_but_no_private_address(idle_relay, host):
    relay = idle_relay
    (strict,) = open_adapters(relay.settings).values()
    assert strict.downloads.check("https://replicate.delivery/a")
    with pytest.raises(HostRefused):
        strict.downloads.check("https://cdn.test/a.png")

    relay.configure({"providers.replicate.asset_hosts": None})
    await relay.start()
    for link, cause in [(f"https://127.0.0.1:{host.port}/a.png", "private address"), (f"{host.url}/a.png", "HTTPS")]:
        job = await relay.run({"output": link})
        assert job.error.code == "output_rejected" and cause in job.error.message
    assert host.requests == []

    await relay.restart({"providers.replicate.asset_hosts": "127.0.0.1"})
    assert (await relay.ended(await retry(relay, job))).state == "completed"
    assert len(relay.sim.bills) == 2


@pytest.mark.parametrize(("module", "rule"), [(copying, "finish"), (tracking, "_latch")])
async def test_a_rule_that_raises_backs_off_shows_and_can_be_ended(relay, host, monkeypatch, module, rule):
    monkeypatch.setattr(module, rule, lambda *_: 1 / 0)
    job = await relay.submit({"output": host.links("a.png")})
    job = await relay.when(job, lambda it: "ZeroDivisionError" in (it.waiting.last_error or ""))
    if rule == "finish":

        async def backed_off():
            return await relay.sql("SELECT FROM tasks WHERE kind = 'copy' AND tries >= 3")

        await eventually(backed_off)
        assert host.counts["/a.png"] == 2 and len(await relay.objects()) == 1
    assert "cannot go on" in (await relay.command("audit", expect=1)).stdout

    await relay.client.cancel(job.job_id)
    job = await relay.ended(job, 20)
    assert (job.state, len(job.output_assets)) == ("canceled", 1 if rule == "finish" else 0)
    await holds_only_the_files_of(relay, job)
    await relay.command("audit")
