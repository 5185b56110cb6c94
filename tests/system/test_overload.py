import asyncio
import threading
from collections import Counter
from contextlib import contextmanager

import aiohttp
import orjson
import pytest
from confluent_kafka import Producer

from jobrelay.kafka.reader import committed_and_first, plan
from jobrelay.ledger.leases import INPUT_BYTES_MAX
from jobrelay.net import asgi
from jobrelay.runtime import loops
from jobrelay.schemas.errors import Unavailable
from jobrelay.settings import MIB
from jobrelay.streams.processor import Processor, RecordsSkipped
from jobrelay.workers import lease_loop
from tests.support.relay import MODEL, without
from tests.support.waiting import eventually


@contextmanager
def peak_memory(node):
    """A list whose last item is the most memory that the process has held since."""
    peaks, done = [node.usage.memory_info().rss], threading.Event()

    def sample():
        while not done.wait(0.02):
            peaks.append(max(peaks.pop(), node.usage.memory_info().rss))

    sampling = threading.Thread(target=sample)
    sampling.start()
    try:
        yield peaks
    finally:
        done.set()
        sampling.join()


async def test_requests_past_the_limit_get_503_and_webhooks_have_their_own_room(idle_relay):
    relay = idle_relay
    relay.configure({"limits.requests_max": 5})
    await relay.start()
    job = await relay.held()
    waits = [
        asyncio.create_task(relay.http.get(f"/v1/jobs/{job.job_id}", headers={"Prefer": "wait=60"})) for _ in range(6)
    ]
    await eventually(lambda: sum(it.done() for it in waits) >= 2)
    refused = next(it.result() for it in waits if it.done())
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "2")
    assert "limits.requests_max" in refused.json()["detail"]
    assert (await relay.http.get("/healthz")).status_code == 200

    await relay.sim.finish()
    assert Counter(it.json().get("state") for it in await asyncio.gather(*waits)) == {"completed": 4, None: 2}
    assert (await relay.http.get("/v1/jobs")).status_code == 200


async def test_a_flood_of_big_bodies_is_refused_in_bounded_memory_and_small_ones_pass(idle_relay):
    relay = idle_relay
    node = await relay.spawn(["api"])
    small = await relay.submit()
    body = orjson.dumps({"provider": "replicate", "model": MODEL, "input": {"prompt": "x" * 8 * MIB}})

    async def post(session, number):
        headers = {"Authorization": f"Bearer {relay.api_key}", "Idempotency-Key": f"big-{number}"}
        async with session.post(f"{relay.url}/v1/jobs", data=memoryview(body), headers=headers) as response:
            return response.status, response.headers.get("retry-after")

    before = node.usage.memory_info().rss
    with peak_memory(node) as peaks:
        async with aiohttp.ClientSession() as session:
            async with relay.holding_locks("LOCK job_inputs"):
                posts = [asyncio.create_task(post(session, number)) for number in range(100)]
                await eventually(lambda: sum(it.done() for it in posts) >= 93, 60)
                assert (await relay.http.post("/v1/jobs", content=b"[]")).status_code == 400
            answers = Counter(await asyncio.gather(*posts))
    assert set(answers) == {(201, None), (503, "2")}
    assert await relay.sql("SELECT count(*) - 1 FROM jobs") == [(answers[201, None],)]
    assert peaks[-1] - before < 600 * MIB  # The bodies alone are 800 MiB.
    assert (await relay.client.get(small.job_id)).state == "creating"


async def test_a_body_that_never_ends_gives_up_its_place(relay, monkeypatch):
    monkeypatch.setattr(asgi, "BODY_SECONDS", 0.2)
    reader, writer = await asyncio.open_connection("127.0.0.1", relay.port)
    writer.write(b"POST /webhooks/replicate HTTP/1.1\r\nHost: relay\r\nContent-Length: 100\r\n\r\n{")
    assert b" 408 " in await reader.readline()
    writer.close()


async def test_a_submitter_holds_only_so_many_big_inputs(idle_relay, monkeypatch):
    relay, may_reply = idle_relay, asyncio.Event()
    await relay.start(without("submitter"))
    size = 12 * MIB
    for number in range(12):
        await relay.client.submit("replicate", MODEL, {"prompt": f"{number}" + "x" * size}, key=f"big-{number}")
    monkeypatch.setattr(relay.sim.lifecycle, "launch", lambda job: may_reply.wait())
    await relay.start(["submitter"])
    most = INPUT_BYTES_MAX // size + 1
    await eventually(lambda: len(relay.sim.bills) >= most)
    assert await relay.sql("SELECT count(*) FROM operations WHERE state <> 'pending'") == [(most,)]
    may_reply.set()
    await eventually(lambda: len(relay.sim.bills) == 12)


@pytest.mark.parametrize("events", [60_000, pytest.param(1_000_000, marks=pytest.mark.timeout(900))])
@pytest.mark.long
async def test_a_backlog_drains_in_flat_memory(idle_relay, events):
    relay = idle_relay
    await relay.start()
    await relay.all_ended(await relay.submit_many(200))
    await relay.stop_all()
    kafka, records = relay.settings.kafka, await relay.records("provider-events")
    name = records[0].topic()

    def add_repeats(count):
        producer = Producer({"bootstrap.servers": kafka.bootstrap_servers})
        for number in range(count):
            producer.produce(name, records[number % len(records)].value(), records[number % len(records)].key())
            if number % 10_000 == 0:
                producer.flush()
        producer.flush()

    def is_drained():
        group = f"{relay.name}.processor"
        return all(committed_and_first(kafka, group, name, it.partition)[0] == it.end for it in plan(kafka, [name]))

    async def peak_while_draining(count):
        await asyncio.to_thread(add_repeats, count)
        node = await relay.spawn(["processor"])
        with peak_memory(node) as peaks:
            await eventually(lambda: asyncio.to_thread(is_drained), 800)
        assert await node.terminate() == 0
        return peaks[-1]

    [(duplicates,)] = await relay.sql("SELECT sum(duplicates) FROM jobs")
    assert await peak_while_draining(events) < await peak_while_draining(events // 4) + 40 * MIB
    assert await relay.sql("SELECT sum(duplicates) >= %s FROM jobs", duplicates + events * 5 // 4) == [(True,)]


async def test_the_processor_takes_no_record_that_follows_a_skipped_one(idle_relay):
    relay = idle_relay
    node = await relay.start(without("processor"))
    processor = Processor(node.process.ledger)
    await processor.process([(0, 0, b"not an event"), (0, 1, b"nor this")])
    with pytest.raises(RecordsSkipped):
        await processor.process([(0, 3, b"after a hole")])
    assert await relay.sql("SELECT count(*) FROM dead_letters") == [(2,)]


async def test_a_loop_that_hangs_fails_healthz_until_it_moves(relay, monkeypatch):
    monkeypatch.setattr(loops, "STUCK_SECONDS", 0.5)

    async def health(status):
        response = await relay.http.get("/healthz")
        return response.status_code == status and response.json()

    async def names_the_publisher():
        return "The publisher" in str(await health(503))  # Another loop may meet the lock first.

    async with relay.holding_locks("SELECT FROM publisher FOR UPDATE"):
        await eventually(names_the_publisher)
    assert await eventually(lambda: health(200)) == {"status": "alive"}


async def test_a_loop_that_dies_ends_the_process(relay, monkeypatch):
    async def outage_then_bug(*arguments):
        raise next(errors, ZeroDivisionError())

    errors = iter([Unavailable("away")] * 20)
    monkeypatch.setattr(lease_loop, "claim_tasks", outage_then_bug)
    with pytest.raises(ZeroDivisionError):
        await relay.nodes.pop().task
