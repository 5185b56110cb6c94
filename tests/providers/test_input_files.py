"""Input files for a provider that cannot reach us."""

import asyncio
import base64

import pytest

from jobrelay.adapters.input_files import INLINE_BYTES_MAX
from jobrelay.client import ApiError, calls
from jobrelay.sim.fal import FalSim
from jobrelay.sim.faults import HANG_UP
from jobrelay.sim.replicate import ReplicateSim
from jobrelay.sim.runpod import RunpodSim
from tests.support.values import image
from tests.support.waiting import each_at_once


async def uploaded(relay, name, content):
    (relay.folder / name).write_bytes(content)
    return {"$asset": (await relay.client.upload(relay.folder / name)).asset_id}


async def test_without_public_url_files_are_uploaded_or_inlined(idle_relay):
    relay, photo = idle_relay, image("PNG")
    sims = {"replicate": relay.sim, "fal": await relay.add_account("fal", FalSim())}
    runpod = await relay.add_account("runpod", RunpodSim())
    relay.configure({"public_url": None, "timing.lease_seconds": 60})
    await relay.start()

    async def run(name, sim, job_input, key, **options):
        return await relay.ended(await relay.client.submit(name, sim.model, job_input, key=f"{name}-{key}", **options))

    async def uploads_once_for_four_jobs(name):
        sim, mark = sims[name], await uploaded(relay, f"{name} é.png", photo)
        sim.faults.fail_next = {"upload": [HANG_UP, 503, 429]}
        jobs = await each_at_once(lambda seed: run(name, sim, {"images": [mark], "seed": seed}, seed), range(4))
        [(url, file)] = sim.uploads.items()
        assert (file.data, file.content_type) == (photo, "image/png") and file.name.endswith(".png")
        assert [sent["images"] for _, sent in sim.bills] == [[url]] * 4
        details = [event.detail for job in jobs for event in (await relay.timeline(job)).events]
        assert {(job.state, job.attempt) for job in jobs} == {("completed", 1)}
        assert sum("was not uploaded" in it for it in details) == 3 and not any("uncertain" in it for it in details)

        chained = await run(name, sim, {"image": {"$after": "$.output"}}, "chained", after=jobs[0].job_id)
        assert chained.state == "completed" and len(sim.uploads) == 2
        sim.faults.fail_next = {"upload": [413]}
        refused = await run(name, sim, {"image": await uploaded(relay, f"{name}.txt", b"text")}, "refused")
        assert refused.error.code == "provider_rejected" and "not uploaded" in refused.error.message
        assert len(sim.bills) == 5

    await each_at_once(uploads_once_for_four_jobs, sims)

    assert (await run("runpod", runpod, {"image": await uploaded(relay, "a.png", photo)}, "small")).state == "completed"
    assert runpod.bills[0][1] == {"image": f"data:image/png;base64,{base64.b64encode(photo).decode()}"}
    half = await uploaded(relay, "half.bin", bytes(INLINE_BYTES_MAX // 2 + 1))
    with pytest.raises(ApiError, match="fit inside an input") as refusal:
        await run("runpod", runpod, {"images": [half, half]}, "large")
    assert (refusal.value.code, len(runpod.bills)) == ("asset_unreachable", 1)
    assert await relay.reviews() == []


class SlowUploads(ReplicateSim):
    async def _upload(self, request):
        await request.post()
        await asyncio.sleep(3.2)
        return await super()._upload(request)


@pytest.mark.long
async def test_an_upload_that_outlasts_its_claim_is_not_made_again(idle_relay):
    relay = idle_relay
    sim = await relay.add_account("slow", SlowUploads())
    relay.configure({"public_url": None, "timing.call_timeout_seconds": 6})
    await relay.start()
    job_input = {"image": await uploaded(relay, "a.png", image("PNG"))}
    job = await relay.ended(await relay.client.submit("slow", sim.model, job_input, key="slow"))
    assert (job.state, len(sim.uploads), len(sim.bills)) == ("completed", 1, 1)
    assert any("stalled" in event.detail for event in (await relay.client.send(calls.timeline(job.job_id))).events)
