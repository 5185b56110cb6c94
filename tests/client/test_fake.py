"""The controls that only the fake has. `test_contract.py` holds it to what a real installation does."""

import asyncio
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from jobrelay.client import JobrelayError, calls
from jobrelay.client.fake import FakeRelay, File, ModelError


def test_a_function_makes_the_output_from_the_input():
    def caption(input):
        if input["prompt"] == "gore":
            raise ModelError("NSFW")
        return {"words": 2, "files": [File(relay.read(input["text"]).upper(), "loud.srt")]}

    relay = FakeRelay()
    relay.model("captions", caption)
    client = relay.client()
    text = {"$asset": client.upload(b"a fox").asset_id}
    job = client.run_on_route("captions", {"prompt": "shout", "text": text}, key="a")
    (file,) = job.output_assets
    assert (job.output, job.cost) == ({"words": 2, "files": [file.url]}, None)
    assert (file.name, file.content_type, relay.read(file.url)) == ("loud.srt", "text/plain", b"A FOX")
    assert client.run_on_route("captions", {"prompt": "gore"}, key="b").error.message == "NSFW"
    assert [(it.model, it.input["prompt"]) for it in relay.sent] == [("captions", "shout"), ("captions", "gore")]


def test_a_mistake_in_the_test_is_raised_and_not_hidden_in_a_job():
    relay = FakeRelay()
    relay.model("acme/painter", lambda input: input["missing"])
    client = relay.client()
    with pytest.raises(KeyError):
        client.run("replicate", "acme/painter", {}, key="a")
    with pytest.raises(ValueError, match="hold=True"):
        relay.finish(client.run("replicate", "acme/other", {}, key="b").job_id)
    with pytest.raises(JobrelayError, match="GET /v1/reviews"):
        client.send(calls.reviews())


def test_threads_share_one_job_and_the_default_output_is_an_image():
    relay = FakeRelay()
    with relay.client() as client, ThreadPoolExecutor(8) as threads:
        jobs = list(threads.map(lambda _: client.run("replicate", "acme/painter", {}, key="a"), range(40)))
    assert {job.job_id for job in jobs} == {sent.job_id for sent in relay.sent} and len(relay.sent) == 1
    assert Image.open(io.BytesIO(relay.read(jobs[0].output[0]))).getpixel((0, 0)) == (128, 128, 128)


async def test_a_wait_and_a_stream_let_the_test_go_on_and_end_the_job():
    relay = FakeRelay()
    relay.model("acme/video", hold=True)
    async with relay.async_client() as client:
        job = await client.submit("replicate", "acme/video", {}, key="a")
        waiting, events = asyncio.create_task(client.wait(job.job_id)), client.live(job.job_id)
        watching = asyncio.ensure_future(anext(events))
        await asyncio.sleep(0)
        relay.show(job.job_id, progress=0.4)
        assert (await watching).progress == 0.4 and not waiting.done()
        relay.finish(job.job_id, ModelError("out of memory"))
        assert [event.job async for event in events] == [await waiting]
        assert waiting.result().error.message == "out of memory"


def test_it_tells_what_a_token_was_made_for():
    relay = FakeRelay()
    token = relay.client().create_token(user="ann").token
    assert relay.tokens[token].user == "ann"
