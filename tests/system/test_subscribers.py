import asyncio
import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import jsonschema
import pytest
from aiohttp import web
from cloudevents.core.bindings.kafka import KafkaMessage, from_kafka_event
from confluent_kafka import Producer
from standardwebhooks import Webhook, WebhookVerificationError

from jobrelay.client import ApiError, AsyncClient, JobrelayError, Subscriber, calls
from jobrelay.local.ports import free_port, is_listening
from jobrelay.schemas.contracts import documents
from tests.support.endpoint import Endpoint
from tests.support.nodes import clean_environment
from tests.support.relay import MODEL
from tests.support.waiting import eventually

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
async def calling_back(idle_relay):
    idle_relay.configure({"callbacks.private_hosts": "127.0.0.1", "timing.callback_retry_first_seconds": 0.05})
    idle_relay.configure({"callbacks.timeout_seconds": 150})  # Tries are counted, and a timeout would add one.
    await idle_relay.start()
    return idle_relay


@contextmanager
def example(relay, name, *arguments, **variables):
    """Yields a function that gives the event ids that the example has printed."""
    output = relay.folder / "example.log"
    with output.open("w") as log:
        command = [sys.executable, EXAMPLES / name, *map(str, arguments)]
        child = subprocess.Popen(command, stdout=log, stderr=log, cwd=relay.folder, env=clean_environment() | variables)
    try:
        yield lambda: [word for word in output.read_text().split() if word.startswith("evt_")]
    finally:
        child.kill()
        child.wait()
        print(output.read_text())


async def events_around_an_aborted_one(relay):
    await relay.run()
    (record,) = await eventually(lambda: relay.records("completions"))
    producer = Producer({"bootstrap.servers": relay.settings.kafka.bootstrap_servers, "transactional.id": relay.name})

    def abort():
        producer.init_transactions(20)
        producer.begin_transaction()
        for partition in range(2):
            producer.produce(record.topic(), record.value().replace(b"evt_", b"evt_aborted"), partition=partition)
        producer.flush(20)
        producer.abort_transaction(20)

    await asyncio.to_thread(abort)
    await relay.all_ended(await relay.submit_many(12))
    return sorted(event["id"] for event in await relay.completions(13))


async def callbacks_of(relay, job):
    return [event.detail for event in (await relay.timeline(job)).events if event.kind == "callback"]


async def test_events_fit_their_schemas_and_the_cloudevents_sdk_reads_them(relay):
    jobs = await relay.assert_promises([await relay.submit(it) for it in ({}, {"status": "failed"}, {"reject": "no"})])
    await relay.post_webhook(b"\xff")
    for stream in ("completions", "transitions", "provider-events"):
        for event in await eventually(lambda stream=stream: relay.events(stream)):
            jsonschema.validate(event, documents()[f"{stream}.schema.json"])
    parsed = [
        from_kafka_event(KafkaMessage(dict(it.headers()), it.key(), it.value()))
        for it in await relay.records("completions")
    ]
    assert {(it.get_subject(), it.get_type(), it.get_data()["state"]) for it in parsed} == {
        (job.job_id, f"jobrelay.job.{job.state}", job.state) for job in jobs
    }


async def test_a_tenant_may_have_its_own_topic(idle_relay):
    relay = idle_relay
    relay.configure({"tenants.alice.completions_topic": f"{relay.name}.alice"})
    assert f"{relay.name}.alice" in (await relay.command("migrate")).stderr
    await relay.start()
    hers, other = await relay.run(client=relay.client_with(await relay.new_key("alice"))), await relay.run()
    assert [event["subject"] for event in await relay.completions()] == [other.job_id]
    assert [event["subject"] for event in await relay.events("alice")] == [hers.job_id]
    assert len((await relay.command("tail", "--no-follow")).stdout.splitlines()) == 2


async def test_the_subscriber_skips_aborted_events_and_resumes_at_the_unhandled_one(relay):
    expected, seen = await events_around_an_aborted_one(relay), []
    place = (relay.settings.kafka.bootstrap_servers, "group-" + relay.name, f"{relay.name}.completions")

    def crash_at_the_fifth():
        with Subscriber(*place, kafka={"isolation.level": "read_uncommitted"}) as subscriber:
            for event in subscriber:
                if len(seen) == 4:
                    raise RuntimeError("the handler failed")
                seen.append(event.id)

    with pytest.raises(RuntimeError):
        await asyncio.to_thread(crash_at_the_fifth)
    with Subscriber(*place) as subscriber:
        async for event in subscriber:
            seen.append(event.id)
            if len(seen) == len(expected):
                break
    assert sorted(seen) == expected


@pytest.mark.parametrize("name", ["kafka_subscriber.py", "faust_agent.py"])
async def test_the_kafka_examples_see_each_committed_event_and_no_other(relay, name):
    expected = await events_around_an_aborted_one(relay)
    servers, topic = relay.settings.kafka.bootstrap_servers, f"{relay.name}.completions"
    arguments = ["worker"] if "faust" in name else [servers, topic]
    with example(relay, name, *arguments, BOOTSTRAP_SERVERS=servers, TOPIC=topic) as printed:
        await eventually(lambda: set(printed()) >= set(expected), 120)
        assert sorted(printed()) == expected


async def test_the_callback_example(calling_back):
    relay, port = calling_back, free_port()
    secret = (await relay.client.send(calls.callback_secret())).secret
    with example(relay, "callback_receiver.py", port, CALLBACK_SECRET=secret) as printed:
        await eventually(lambda: is_listening(port), 60)
        await relay.run(callback_url=f"http://127.0.0.1:{port}/done")
        assert await eventually(printed) == [event["id"] for event in await relay.completions()]


async def test_callbacks_are_retried_recorded_resent_and_signed_through_a_rotation(calling_back):
    relay, answers = calling_back, [500, 302, 204, 204]

    async def answer(request):
        return web.Response(status=answers.pop(0), headers={"Location": "/elsewhere"})

    async def deliveries(count):
        return len(await callbacks_of(relay, job)) == count

    old = await relay.client.send(calls.callback_secret())
    async with Endpoint(answer) as endpoint:
        job = await relay.run(callback_url=f"{endpoint.url}/done?order=7")
        await eventually(lambda: deliveries(3))
        new, same = [await relay.client.send(calls.rotate_callback_secret(old.generation)) for _ in range(2)]
        await relay.command("jobs", "resend-callback", job.job_id)
        await eventually(lambda: deliveries(4))

    history, (event,) = await callbacks_of(relay, job), await relay.completions()
    assert "answered 500" in history[0] and "delivered on try 3" in history[2] and new == same != old
    assert {(path, headers["webhook-id"]) for path, headers, _ in endpoint.requests} == {("/done", event["id"])}
    (_, first_headers, first_body), (_, last_headers, last_body) = endpoint.requests[0], endpoint.requests[-1]
    assert Webhook(old.secret).verify(first_body, dict(first_headers)) == event
    assert [Webhook(it.secret).verify(last_body, dict(last_headers)) for it in (old, new)] == [event, event]
    bobs = await relay.client_with(await relay.new_key("bob")).send(calls.callback_secret())
    for secret in (new.secret, bobs.secret, relay.sim.webhook_secret):
        with pytest.raises(WebhookVerificationError):
            Webhook(secret).verify(first_body, dict(first_headers))


async def test_a_dead_endpoint_delays_no_other(calling_back):
    relay = calling_back

    async def hang(request):
        await asyncio.Future()

    async def accept(request):
        return web.Response()

    async with Endpoint(hang) as dead, Endpoint(accept) as live:
        await relay.all_ended(await relay.submit_many(200, {"shape": "text"}, callback_url=dead.url))
        await relay.all_ended(await relay.submit_many(40, {"shape": "text"}, callback_url=live.url))
        await eventually(lambda: len(live.requests) == 40)
        assert 16 <= len(dead.requests) < 32


async def test_callbacks_have_the_address_guard_of_downloads(relay):
    async with Endpoint(None) as endpoint:
        for url in (endpoint.url, f"https://127.0.0.1:{endpoint.port}", "https://", "https://localhost:99999"):
            with pytest.raises(ApiError, match="callback_url"):
                await relay.submit(callback_url=url)
        job = await relay.run(callback_url=f"https://localhost:{endpoint.port}")
        assert "private address" in (await eventually(lambda: callbacks_of(relay, job)))[0]
    assert endpoint.requests == []


async def test_sse_follows_a_job_and_resumes(relay):
    job = await relay.held()

    async def stream(last_id=None, until=None):
        headers = {"Accept": "text/event-stream"} | ({"Last-Event-ID": last_id} if last_id else {})
        frames = [{}]
        async with relay.http.stream("GET", f"/v1/jobs/{job.job_id}/events", headers=headers) as response:
            async for line in response.aiter_lines():
                name, _, value = line.partition(": ")
                if name:
                    frames[-1][name] = json.loads(value) if name == "data" else value
                elif frames[-1]:
                    if frames[-1]["data"]["state"] == until:
                        return frames
                    frames.append({})
        return frames[:-1]

    first = await stream(until="running")
    resuming = asyncio.create_task(stream(first[-1]["id"], until="never"))
    await asyncio.sleep(0.2)
    await relay.sim.finish()
    *rest, end = await resuming

    assert [frame["id"] for frame in first + rest] == [str(event.id) for event in (await relay.timeline(job)).events]
    assert (end["event"], end["data"]) == ("end", (await relay.http.get(f"/v1/jobs/{job.job_id}")).json())
    assert await stream(end["id"]) == []


async def test_the_client_retries_under_one_key_and_resumes_a_download(relay):
    failures = ["lose the reply", 503]

    async def flaky_proxy(request):
        headers = {name: request.headers[name] for name in ("Idempotency-Key", "Range") if name in request.headers}
        real = await relay.http.request(request.method, request.path, content=await request.read(), headers=headers)
        failure = failures.pop(0) if failures else None
        if failure == 503:
            return web.Response(status=503)
        if failure == "cut":
            response = web.StreamResponse(headers={"Content-Length": str(len(real.content))})
            await response.prepare(request)
            await response.write(real.content[:1000])
            await asyncio.sleep(0.1)
        if failure in ("lose the reply", "cut"):
            request.transport.abort()
        return web.Response(body=real.content[::-1] if failure == "garble" else real.content, status=real.status_code)

    async with Endpoint(flaky_proxy) as proxy, AsyncClient(proxy.url, relay.api_key) as client:
        job = await client.submit("replicate", MODEL, {}, key="once")
        assert [headers["Idempotency-Key"] for _, headers, _ in proxy.requests] == ["once"] * 3
        (asset,) = (await relay.assert_promises([job]))[0].output_assets
        with pytest.raises(ApiError, match="Idempotency-Key"):
            await client.submit("replicate", MODEL, {})

        failures += ["garble", "cut"]
        with pytest.raises(JobrelayError, match="SHA-256"):
            await client.download(asset, relay.folder / "out.png")
        assert list(relay.folder.glob("*out.png*")) == []
        assert (await client.download(asset, relay.folder / "out.png")).stat().st_size == asset.size
        assert proxy.requests[-1][1]["Range"] == "bytes=1000-"
