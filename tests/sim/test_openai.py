"""OpenAI's own client, which here checks every reply against its types."""

import base64
import hashlib
import json

import openai
import pytest

from jobrelay.sim.openai import OpenAISim


@pytest.fixture
async def sim(receiver):
    async with OpenAISim(run_seconds=0, webhook_url=receiver.url) as simulator:
        yield simulator


@pytest.fixture
async def sdk(sim):
    http = openai.DefaultAsyncHttpxClient(verify=False, trust_env=False)
    access = {"api_key": sim.api_key, "base_url": sim.base_url, "webhook_secret": sim.webhook_secret}
    async with openai.AsyncOpenAI(
        **access, max_retries=0, http_client=http, _strict_response_validation=True
    ) as client:
        yield client


async def respond(sim, sdk, **script):
    queued = await sdk.responses.create(model=sim.model, background=True, **sim.job_input({"hold": True, **script}))
    assert queued.status == "queued"
    await sim.finish(queued.id)
    return await sdk.responses.retrieve(queued.id)


async def start_batch(sim, sdk, rows=2, **script):
    requests = sim.batch_input({"hold": True, **script}, rows)["requests"]
    lines = "\n".join(json.dumps({"method": "POST", "url": "/v1/responses", **request}) for request in requests)
    file = await sdk.files.create(file=("in.jsonl", lines.encode()), purpose="batch")
    body = {"endpoint": "/v1/responses", "completion_window": "24h", "metadata": {"job_id": "mine"}}
    return await sdk.batches.create(input_file_id=file.id, **body)


async def test_each_kind_of_output(sim, sdk):
    image = await respond(sim, sdk)
    assert [hashlib.sha256(base64.b64decode(image.output[0].result)).hexdigest()] == sim.file_sha256s(image.id)
    text = await respond(sim, sdk, shape="text", status="incomplete")
    assert (text.output_text, text.incomplete_details.reason) == ("A simulated answer.", "max_output_tokens")
    assert text.output[0].content[0].annotations[0].type == "url_citation"
    made = await respond(sim, sdk, shape="file")
    [cited] = made.output[0].content[0].annotations
    file = await sdk.containers.files.content.retrieve(cited.file_id, container_id=cited.container_id)
    assert [hashlib.sha256(file.content).hexdigest()] == sim.file_sha256s(made.id)
    assert (await respond(sim, sdk, status="failed")).error.code == "server_error"


async def test_a_webhook_is_thin_and_signed(sim, sdk, receiver):
    response = await respond(sim, sdk)
    [(headers, body)] = receiver.received
    event = sdk.webhooks.unwrap(body, headers)
    assert (event.type, event.data.id) == ("response.completed", response.id)
    for forgery in ("wrong_key", "stale", "altered_body"):
        await sim.send_webhook(response.id, forgery=forgery)
        with pytest.raises(openai.InvalidWebhookSignatureError):
            sdk.webhooks.unwrap(receiver.received[-1].body, receiver.received[-1].headers)


@pytest.mark.parametrize(("end", "word"), [("expired", "expired"), ("canceled", "cancelled")])
async def test_a_batch_cut_short_has_partial_output(sim, sdk, end, word):
    sim.faults.slow_cancel = True
    id = (await start_batch(sim, sdk, rows=4)).id
    await sim.start(id)
    assert (await sdk.batches.cancel(id)).status == (await sdk.batches.retrieve(id)).status == "cancelling"
    await sim.finish(id, end)
    batch = await sdk.batches.retrieve(id)
    assert (batch.status, batch.request_counts.completed, batch.metadata) == (word, 2, {"job_id": "mine"})
    files = [(await sdk.files.content(file)).content for file in (batch.output_file_id, batch.error_file_id)]
    assert [hashlib.sha256(file).hexdigest() for file in files] == sim.file_sha256s(id)
    assert [json.loads(line)["custom_id"] for line in files[0].splitlines()] == ["row-1", "row-0"]
    with pytest.raises(openai.AuthenticationError):
        await sdk.with_options(api_key="wrong").files.content(batch.output_file_id)
    sim.expire(id)
    with pytest.raises(openai.NotFoundError):
        await sdk.files.content(batch.output_file_id)


async def test_batches_are_listed_by_page_and_an_empty_one_fails(sim, sdk):
    ids = [(await start_batch(sim, sdk, rows)).id for rows in (1, 1, 0)]
    await sim.finish(ids[2])
    listed = [batch async for batch in sdk.batches.list(limit=2)]
    assert [batch.id for batch in listed] == ids[::-1]
    assert (listed[0].status, listed[0].errors.data[0].line) == ("failed", 1)


async def test_both_meanings_of_429(sim, sdk):
    sim.faults.update({"fail_next": {"create": [429]}, "account_status": 402})
    for code in ("rate_limit_exceeded", "insufficient_quota"):
        with pytest.raises(openai.RateLimitError) as refusal:
            await respond(sim, sdk)
        assert refusal.value.code == code
