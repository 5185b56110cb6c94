"""Outputs and file hosts as integrators have met them, and what the simulator records of each."""

import hashlib
import json
import math
from urllib.parse import urlsplit

import httpx
import pytest


@pytest.fixture
async def stranger():
    """A client with no key."""
    async with httpx.AsyncClient(verify=False, trust_env=False) as client:
        yield client


async def test_a_presigned_link_has_no_extension_and_takes_no_key_and_no_change(caller, stranger):
    [url] = (await caller.start(immediate=True, presigned=True, names=["my song.png"]))["output"]
    assert "." not in urlsplit(url).path and "X-Amz-Signature=" in url
    answer = await stranger.get(url)
    assert answer.headers["Content-Disposition"] == "attachment; filename*=UTF-8''my%20song.png"
    refused = [await caller.get(url), await stranger.get(url[:-1]), await stranger.get(url.partition("?")[0])]
    assert [it.status_code for it in [answer, *refused]] == [200, 400, 403, 403]


async def test_a_named_file_is_what_its_name_says(sim, caller):
    names = ["my song.png", "style.safetensors", "captions.srt"]
    made = await caller.start(immediate=True, files=4, names=names)
    assert [url.rpartition("/")[2] for url in made["output"]] == [*names, "out-3.png"]
    image, weights, subtitles, _ = contents = [(await caller.get(url)).content for url in made["output"]]
    assert [hashlib.sha256(it).hexdigest() for it in contents] == sim.file_sha256s(made["id"])
    assert image.startswith(b"\x89PNG") and b" --> " in subtitles
    assert json.loads(weights[8 : 8 + int.from_bytes(weights[:8], "little")])["weight"]["dtype"] == "U8"


@pytest.mark.parametrize("file_bytes", [1000, 600_000])
async def test_the_report_tells_which_files_can_be_fetched_and_how_often_each_went_whole(sim, caller, file_bytes):
    first, gone, last = (await caller.start(immediate=True, files=3, gone=[1], file_bytes=file_bytes))["output"]
    assert [(await caller.get(url)).status_code for url in (first, first, gone, gone)] == [200, 200, 404, 404]
    await caller.get(last, headers={"Range": "bytes=0-9"})
    sim.faults.fail_next = {"download": [0]}
    with pytest.raises(httpx.TransportError):
        await caller.get(last)
    [bill] = (await caller.get(f"{sim.url}/_sim/report")).json()["bills"]
    assert (bill["fetchable"], bill["whole_downloads"]) == ([True, False, True], [2, 0, 0])


@pytest.mark.parametrize("fault", ["file_404", "read_404"])
async def test_a_404_lasts_for_a_while(sim, caller, fault):
    made = await caller.start(immediate=True)
    url = made["output"][0] if fault == "file_404" else made["urls"]["get"]
    sim.faults.update({fault: 1, "missing_seconds": 3600})
    assert [(await caller.get(url)).status_code for _ in range(2)] == [404, 404]
    sim.faults.missing_seconds = 0
    assert ((await caller.get(url)).status_code, sim.injected[fault]) == (200, 1)


async def test_a_trickle_goes_on_after_the_fault_is_lifted(sim, caller):
    made = await caller.start(immediate=True, shape="file")
    sim.faults.trickling_file = 1
    async with caller.stream("GET", made["output"]) as answer:
        sim.faults.trickling_file = 0
        chunks = answer.aiter_raw()
        start = await anext(chunks) + await anext(chunks)
    assert len(start) < 1000 and sim.jobs[made["id"]].whole_downloads == {}
    assert (await caller.get(made["output"])).content.startswith(start)


@pytest.mark.parametrize("shape", ["linked_tokens", "cited"])
async def test_any_request_for_a_link_in_an_answer_is_counted(sim, caller, shape):
    made = await caller.start(immediate=True, shape=shape)
    link = made["output"][2] if shape == "linked_tokens" else made["output"]["citations"][0]
    assert [(await caller.request(method, link)).status_code for method in ("GET", "HEAD")] == [200, 200]
    assert sim.jobs[made["id"]].page_fetches == 2


async def test_odd_values_are_in_reads_and_webhooks(caller, receiver, until):
    made = await caller.subscribe(receiver, ["completed"], nan_metric=True, cut_logs=True)
    await until(lambda: receiver.received)
    for body in (receiver.received[0].body, (await caller.get(made["urls"]["get"])).content):
        with pytest.raises(UnicodeDecodeError):
            body.decode()
        told = json.loads(body.decode(errors="replace"))
        assert math.isnan(told["metrics"]["loss"]) and "predict_time" in told["metrics"] and told["output"]
