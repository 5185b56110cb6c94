"""Output files: real images, ranges, expiry and the download faults."""

import base64
import hashlib
import io
import tracemalloc

import httpx
import pytest
from PIL import Image

from jobrelay.sim.png import BLOCK_BYTES, PNG_BYTES_MIN, Png

SIZE = 929_531


def pixels(content):
    Image.open(io.BytesIO(content)).verify()
    return Image.open(io.BytesIO(content)).convert("RGB").tobytes()


@pytest.fixture
async def url(caller):
    return (await caller.start(immediate=True, shape="file", file_bytes=SIZE))["output"]


@pytest.mark.parametrize("spare", [0, 1, BLOCK_BYTES - 1, BLOCK_BYTES, BLOCK_BYTES + 1, 3 * BLOCK_BYTES + 5])
def test_an_image_of_any_size_is_valid(spare):
    content = Png("fox", PNG_BYTES_MIN + spare).read()
    assert (len(content), len(pixels(content))) == (PNG_BYTES_MIN + spare, 64 * 64 * 3)


async def test_each_file_is_another_image_with_the_reported_hash(sim, caller):
    predictions = [await caller.start(immediate=True, files=2) for _ in range(2)]
    files = [(await caller.get(url)).content for prediction in predictions for url in prediction["output"]]
    reported = [digest for prediction in sim.predictions.values() for digest in prediction.file_sha256s]
    assert [hashlib.sha256(file).hexdigest() for file in files] == reported
    assert len({pixels(file) for file in files}) == 4
    assert [prediction.downloads for prediction in sim.predictions.values()] == [2, 2]


async def test_a_data_uri_holds_the_file(sim, caller):
    prediction = await caller.start(immediate=True, shape="data_uri")
    content = base64.b64decode(prediction["output"][0].removeprefix("data:image/png;base64,"))
    assert [hashlib.sha256(content).hexdigest()] == sim.predictions[prediction["id"]].file_sha256s


async def test_a_huge_file_streams_in_flat_memory(caller):
    [url] = (await caller.start(immediate=True, file_bytes=5 * 10**9))["output"]
    assert (await caller.get(url, headers={"Range": "bytes=-8"})).content.startswith(b"IEND")
    tracemalloc.start()
    try:
        async with caller.stream("GET", url) as reply:
            async for _ in reply.aiter_raw():
                if reply.num_bytes_downloaded > 50 * 10**6:
                    break
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert reply.headers["Content-Length"] == "5000000000"
    assert peak < 10 * 10**6


async def test_ranges(sim, caller, url):
    whole = await caller.get(url)
    for text, part in [("5-9", slice(5, 10)), ("300000-", slice(300_000, None)), ("-7", slice(-7, None))]:
        reply = await caller.get(url, headers={"Range": f"bytes={text}", "If-Range": whole.headers["ETag"]})
        assert (reply.status_code, reply.content) == (206, whole.content[part])
    assert reply.headers["Content-Range"] == f"bytes {SIZE - 7}-{SIZE - 1}/{SIZE}"
    assert (await caller.get(url, headers={"Range": f"bytes={SIZE}-"})).status_code == 416
    assert (await caller.get(url, headers={"Range": "bytes=5-", "If-Range": '"old"'})).status_code == 200
    sim.faults.range_requests = False
    assert (await caller.get(url, headers={"Range": "bytes=5-"})).content == whole.content


@pytest.mark.parametrize("faults", [{"truncated_file": 1}, {"fail_next": {"download": [0]}}])
async def test_a_truncated_file_announces_its_full_length(sim, caller, url, faults):
    sim.faults.update(faults)
    with pytest.raises(httpx.RemoteProtocolError, match=f"received {SIZE // 2} bytes, expected {SIZE}"):
        await caller.get(url)


async def test_failed_downloads(sim, caller, url):
    sim.faults.update({"file_5xx": 1, "fail_next": {"download": [403]}})
    assert [(await caller.get(url)).status_code for _ in range(2)] == [403, 503]


async def test_a_stalled_file_goes_on_when_the_fault_is_lifted(sim, caller, url):
    sim.faults.stalled_file = 1
    content = b""
    async with caller.stream("GET", url) as reply:
        async for piece in reply.aiter_raw():
            content += piece
            if len(content) == SIZE // 2:
                await caller.get("/account")
                assert sim.calls[-1][1:] == ("download", None)
                sim.faults.stalled_file = 0
    assert sim.faults.stalled_file == 0
    assert content == (await caller.get(url)).content


async def test_data_is_removed_on_request_or_after_its_lifetime(sim, caller, until):
    first = await caller.start(immediate=True)
    sim.expire(first["id"])
    sim.faults.file_lifetime_seconds = 0.01
    second = await caller.start(immediate=True)
    await until(lambda: sim.predictions[second["id"]].data_removed)
    for prediction in (first, second):
        now = await caller.read(prediction["id"])
        assert (now["status"], now["data_removed"], now["output"]) == ("succeeded", True, None)
        assert (await caller.get(prediction["output"][0])).status_code == 404
