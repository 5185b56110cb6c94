"""A create without a key that is sent again: one bill if it had no answer, and two if it was meant."""

import asyncio
import subprocess
from contextlib import asynccontextmanager

import httpx
import orjson
import pytest
import replicate
from replicate.exceptions import ReplicateError

from jobrelay.schemas.errors import Unavailable
from jobrelay.service.submission import Submission
from tests.support.environments import environment
from tests.support.facade import ROOT, predict, when
from tests.support.javascript import node_environment
from tests.support.relay import MODEL, without
from tests.support.waiting import eventually

CREATE = f"{ROOT}/models/{MODEL}/predictions"
HELD = {"input": {"sim": {"hold": True}}}
BAD_GATEWAY = b"HTTP/1.1 502 Bad Gateway\r\ncontent-length: 2\r\nconnection: close\r\n\r\n{}"


async def waiting_create(relay, url=None):
    """Sends a create that waits, and returns its connection for the test to drop."""
    _, writer = await asyncio.open_connection("127.0.0.1", httpx.URL(url or relay.url).port)
    body = orjson.dumps(HELD)
    head = f"POST {CREATE} HTTP/1.1\r\nHost: relay\r\nAuthorization: Bearer {relay.api_key}\r\nPrefer: wait\r\n"
    writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
    return writer


async def send_again(relay, url=None, http=None, retries=None):
    headers = {} if retries is None else {"x-stainless-retry-count": str(retries)}
    answer = await (http or relay.http).post((url or relay.url) + CREATE, content=orjson.dumps(HELD), headers=headers)
    assert answer.status_code == 201, answer.text
    return answer.json()["id"]


async def job_ids(relay, count):
    async def enough():
        ids = [job_id for (job_id,) in await relay.sql("SELECT job_id FROM jobs ORDER BY job_id")]
        return len(ids) >= count and ids

    return await eventually(enough)


async def all_are(relay, state):
    return await relay.sql("SELECT DISTINCT state FROM keyless_creates") == [(state,)]


@asynccontextmanager
async def failing_proxy(relay, failures, says=BAD_GATEWAY, *, drops_upstream=True):
    """It gives up on its first connections once jobrelay has their job. Yields its URL and its connections."""
    connections, tasks = [], []

    async def pipe(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)

    async def has_taken(count):
        seen.update(await relay.sql("SELECT request_id FROM keyless_creates JOIN jobs USING (request_key)"))
        return len(seen) >= count

    async def serve(reader, writer):
        up_reader, up_writer = await asyncio.open_connection("127.0.0.1", relay.port)
        connections.append((writer, up_writer))
        tasks.append(asyncio.create_task(pipe(reader, up_writer)))
        if (number := len(connections)) > failures:
            tasks.append(asyncio.create_task(pipe(up_reader, writer)))
            return
        await eventually(lambda: has_taken(number))
        writer.write(says)
        writer.close()
        if drops_upstream:
            up_writer.close()
        if number == failures:
            await eventually(lambda: has_taken(number + 1))
            await eventually(lambda: relay.sim.bills)
            await relay.sim.finish()

    seen = set()
    server = await asyncio.start_server(serve, "127.0.0.1", 0)
    try:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", connections
    finally:
        server.close()
        for task in tasks:
            task.cancel()
        for pair in connections:
            for writer in pair:
                writer.close()


async def test_each_dropped_create_is_taken_over_once_by_its_own_tenant_in_any_process(relay):
    other = await relay.start(["api"])
    connections = [await waiting_create(relay) for _ in range(3)]
    dropped = await job_ids(relay, 3)
    for connection in connections:
        connection.transport.abort()
    await eventually(lambda: all_are(relay, "left"))

    assert await send_again(relay, http=relay.http_with(await relay.new_key("bob"))) not in dropped
    assert (await predict(relay.http, {"hold": True}, input={"prompt": "another"}))["id"] not in dropped
    assert (await predict(relay.http, {"hold": True}, headers={"Idempotency-Key": "k"}))["id"] not in dropped
    ids = await asyncio.gather(*(send_again(relay, url) for url in (relay.url, other.url) * 3))
    assert len(set(ids)) == 6 and set(dropped) < set(ids)


async def test_identical_creates_that_are_meant_stay_separate(relay):
    other = await relay.start(["api"])
    headers = {"Prefer": "wait", "x-stainless-retry-count": "0"}
    waits = [
        asyncio.create_task(relay.http.post(url + CREATE, json=HELD, headers=headers))
        for url in (relay.url, other.url) * 2
    ]
    await eventually(lambda: len(relay.sim.bills) == 4)
    later = [await send_again(relay, url) for url in (relay.url, other.url, other.url, relay.url)]
    await eventually(lambda: len(relay.sim.bills) == 8)
    await relay.sim.finish()
    assert len({*later, *(it.json()["id"] for it in await asyncio.gather(*waits))}) == 8

    await eventually(lambda: all_are(relay, "answered"))

    # A process that has stopped left no create unanswered.
    last = await send_again(relay, other.url)
    await other.stop()
    assert await all_are(relay, "answered") and await send_again(relay) != last


async def test_a_retry_that_arrives_before_the_disconnect_is_noticed_waits_for_it(idle_relay):
    relay = idle_relay
    relay.configure({"timing.lease_seconds": 10})
    await relay.start()
    first = await relay.spawn(["api"])
    connection = await waiting_create(relay, first.url)
    (job_id,) = await job_ids(relay, 1)
    first.pause()
    connection.close()
    retry = asyncio.create_task(send_again(relay))
    await eventually(lambda: relay.sql("SELECT FROM keyless_reports HAVING count(*) = 2"))
    assert not retry.done() and await all_are(relay, "open")
    first.resume()
    assert await retry == job_id


async def test_the_create_of_a_killed_process_is_taken_over_and_so_is_its_follower(idle_relay):
    relay = idle_relay
    relay.configure({"timing.lease_seconds": 3})  # A process counts as dead once it has been silent for a lease.
    await relay.start()
    doomed = await relay.spawn(["api"])
    connection = await waiting_create(relay, doomed.url)
    (job_id,) = await job_ids(relay, 1)
    holder = await relay.sql("SELECT request_id FROM keyless_creates")
    doomed.kill()
    connection.close()

    follower = await waiting_create(relay)
    await eventually(lambda: relay.sql("SELECT FROM keyless_creates WHERE request_id <> %s", holder[0][0]))
    follower.close()
    assert await send_again(relay) == job_id
    await eventually(lambda: relay.sim.bills)
    assert await job_ids(relay, 1) == [job_id] and len(relay.sim.bills) == 1
    assert await send_again(relay) != job_id


async def test_a_request_that_says_it_is_a_retry_takes_over_an_answered_one(relay):
    first = await send_again(relay, retries=0)
    assert await send_again(relay, retries=1) == first == await send_again(relay, retries=2)
    others = [await send_again(relay, retries=count) for count in (2, 0, "many", "-1", "9" * 50)]
    assert len({first, *others}) == 6


@pytest.mark.parametrize("since", ["too long ago", "canceled", "erased"])
async def test_a_job_that_nobody_can_be_waiting_for_is_not_taken_over(relay, since):
    connection = await waiting_create(relay)
    (job_id,) = await job_ids(relay, 1)
    connection.close()
    await eventually(lambda: all_are(relay, "left"))
    if since == "too long ago":
        await relay.sql("UPDATE keyless_creates SET changed_at = now() - interval '601 seconds'")
    else:
        await (relay.client.cancel(job_id) if since == "canceled" else relay.http.delete(f"/v1/jobs/{job_id}"))
    assert await send_again(relay) != job_id

    async def is_forgotten():
        await send_again(relay)
        return not await relay.sql("SELECT FROM keyless_creates WHERE state = 'left'")

    if since == "too long ago":
        await eventually(is_forgotten)


async def test_a_create_whose_commit_was_not_confirmed_is_taken_over(relay, monkeypatch):
    create = Submission.create

    async def unconfirmed(*given, **named):
        await create(*given, **named)
        raise Unavailable("PostgreSQL failed")

    with monkeypatch.context() as patch:
        patch.setattr(Submission, "create", unconfirmed)
        assert (await relay.http.post(CREATE, content=orjson.dumps(HELD))).status_code == 503
    assert [await send_again(relay)] == await job_ids(relay, 1)


async def test_creates_with_a_key_write_nothing_for_this(idle_relay):
    relay = idle_relay
    await relay.start(without("submitter"))
    async with relay.holding_locks("LOCK keyless_creates, keyless_reports"):
        await predict(relay.http, headers={"Idempotency-Key": "k"})
        await relay.submit()
    assert await relay.sql("SELECT FROM keyless_creates UNION ALL SELECT FROM keyless_reports") == []


async def test_a_retry_loop_around_the_python_sdk_pays_once_behind_a_proxy_that_answers_502(relay):
    def application(url):
        client = replicate.Client(relay.api_key, base_url=f"{url}/replicate")
        for _ in range(2):
            with pytest.raises(ReplicateError, match="502"):
                client.run(MODEL, {"sim": {"hold": True, "shape": "text"}})
        return client.run(MODEL, {"sim": {"hold": True, "shape": "text"}})

    async with failing_proxy(relay, 2) as (url, _):
        assert await asyncio.to_thread(application, url) == "A simulated answer."
    assert len(relay.sim.bills) == 1 == len(await job_ids(relay, 1))


JAVASCRIPT = """
const replicate = new (require("replicate"))({ auth: process.argv[1], baseUrl: process.argv[2] });
replicate.run("acme/painter", { input: { sim: { hold: true, shape: "text" } } }).then(console.log);
"""
PRE_RELEASE = """
import sys, replicate
client = replicate.Replicate(bearer_token=sys.argv[1], base_url=sys.argv[2])
print(client.run("acme/painter", input={"sim": {"hold": True, "shape": "text"}}))
"""


async def assert_pays_once(relay, command, proxy, variables=None):
    async with proxy as (url, connections):
        command = [*command, relay.api_key, url + ROOT]
        done = await asyncio.to_thread(
            subprocess.run, command, env=variables, capture_output=True, text=True, timeout=100
        )
    assert done.stdout == "A simulated answer.\n", done.stderr
    assert len(connections) >= 3 and len(relay.sim.bills) == 1 == len(await job_ids(relay, 1))


async def test_the_javascript_sdk_pays_once_for_dropped_connections(relay):
    variables = await asyncio.to_thread(node_environment, "replicate@1.4.0")
    await assert_pays_once(relay, ["node", "-e", JAVASCRIPT], failing_proxy(relay, 2, b""), variables)


@pytest.mark.long
async def test_the_python_pre_release_pays_once_although_the_proxy_keeps_its_upstream(relay):
    python = await asyncio.to_thread(environment, "replicate-2", "replicate==2.0.0b4") / "python"
    await assert_pays_once(relay, [python, "-I", "-c", PRE_RELEASE], failing_proxy(relay, 2, drops_upstream=False))


async def test_run_raises_for_a_create_that_the_providers_records_cannot_settle(relay):
    relay.sim.faults.update({"lost_create_reply": 1, "missing_webhook": 1, "echo_webhook": False})
    client = replicate.Client(relay.api_key, base_url=f"{relay.url}/replicate")
    with pytest.raises(replicate.exceptions.ModelError) as failure:
        await asyncio.to_thread(client.run, MODEL, {"prompt": "a kite"})
    assert (await when(relay.http, failure.value.prediction.dict()))["status"] == "failed"
    assert len(relay.calls("create")) == 1 and await relay.reviews() == []
