"""Each limit, just under and far over, against a process with capped memory and time."""

import asyncio
import json
import sys
import time

import orjson
import pytest
from aiohttp import web
from msgspec.structs import replace

from jobrelay.settings import MIB
from tests.support.endpoint import Endpoint
from tests.support.relay import MODEL
from tests.support.waiting import eventually

SECONDS_MAX = 900
MEMORY_BYTES_MAX = 1024 * MIB  # Thread stacks count, touched or not.
CAPPED = [
    sys.executable,
    "-c",
    f"import resource, signal; resource.setrlimit(resource.RLIMIT_DATA, ({MEMORY_BYTES_MAX},) * 2);"
    f"signal.alarm({SECONDS_MAX}); from jobrelay.cli.main import main; main()",
]
SMALL = {
    "limits.body_bytes_max": MIB,
    "limits.file_bytes_max": 2 * MIB,
    "limits.job_files_max": 20,
    "limits.json_values_max": 50_000,
}
FAR = 100
BLOCK = bytes(MIB)

pytestmark = pytest.mark.timeout(SECONDS_MAX + 60)


def assert_refused(answer, status, setting):
    assert answer.status_code == status and f"limits.{setting}" in answer.json()["detail"], answer.text[:500]


def assert_rejected(job, setting):
    assert (job.state, job.error.code) == ("failed", "output_rejected") and f"limits.{setting}" in job.error.message


def create(relay, key, body):
    return relay.http.post("/v1/jobs", content=body, headers={"Idempotency-Key": key})


def request_with(value):
    return b'{"provider":"replicate","model":"%b","input":{"value":%b}}' % (MODEL.encode(), value)


def prediction_with(prediction_id, logs):
    return b'{"id":"%b","status":"processing","logs":%b}' % (prediction_id, logs)


def filled(wrap, size, piece):
    """A body of exactly `size` bytes, most of them a list of `piece`."""
    room = size - len(wrap(b"[0]"))
    return wrap(b"[" + piece * (room // len(piece)) + b" " * (room % len(piece)) + b"0]")


def nested(depth):
    return b"[" * depth + b"]" * depth


async def completed(relay, answer):
    assert answer.status_code == 201, answer.text[:500]
    job = await relay.client.wait(answer.json()["job_id"], 60)
    assert job.state == "completed"
    return job


async def endless(relay, path, size, announced):
    """Sends until the answer comes, as curl does. Returns the answer's status, its detail, and the bytes sent."""
    reader, writer = await asyncio.open_connection("127.0.0.1", relay.port)
    framing = f"Content-Length: {size}" if announced else "Transfer-Encoding: chunked"
    writer.write(
        f"POST {path} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {relay.api_key}\r\n{framing}\r\n\r\n".encode()
    )
    answer, sent = asyncio.create_task(reader.readuntil(b"}")), 0
    while not announced and sent < size and not answer.done():
        writer.write(b"%x\r\n%b\r\n" % (len(BLOCK), BLOCK))
        sent += len(BLOCK)
        await asyncio.sleep(0)
        await writer.drain()
    head, _, body = (await answer).partition(b"\r\n\r\n")
    writer.transport.abort()
    return int(head.split()[1]), json.loads(body)["detail"], sent


async def assert_cut_off(relay, path, setting):
    limit = getattr(relay.settings.limits, setting)
    for announced in (True, False):
        status, detail, sent = await endless(relay, path, FAR * limit, announced)
        assert status == 413 and f"limits.{setting}" in detail and sent < limit + 64 * MIB


async def request_bodies(relay, limits):
    jobs = []
    most_values = b"[" + b"0.1," * (limits.json_values_max - 3) + b"0]"
    assert_refused(await create(relay, "over", request_with(b"[0," + most_values[1:])), 413, "json_values_max")
    assert_refused(
        await create(relay, "over", filled(request_with, limits.body_bytes_max, b"[],")), 413, "json_values_max"
    )
    long_texts = filled(request_with, limits.body_bytes_max, b'"%b",' % (b"a" * 1000))
    for body in (long_texts, request_with(most_values).ljust(limits.body_bytes_max)):
        assert_refused(await create(relay, "over", body + b" "), 413, "body_bytes_max")
        # The provider echoes the input, so each of its replies is larger still.
        jobs.append(await completed(relay, await create(relay, f"body {len(jobs)}", body)))
        assert relay.sim.bills[-1][1] == orjson.loads(body)["input"]
    await assert_cut_off(relay, "/v1/jobs", "body_bytes_max")
    return jobs


async def webhook_bodies(relay, limits):
    for piece in (b'"",', b"[],", b'"\\\\\\ud83d",'):
        body = filled(lambda logs: prediction_with(b"big", logs), limits.body_bytes_max, piece)
        assert_refused(await relay.post_webhook(body + b" "), 413, "body_bytes_max")
        assert (await relay.post_webhook(body)).status_code == 200
    await assert_cut_off(relay, "/webhooks/replicate", "body_bytes_max")
    assert len([it for it in await relay.records("provider-events") if it.key() == b"replicate:big"]) == 3
    # Its last webhook is refused, and a status read brings the result all the same.
    job = await relay.run({"logs_bytes": limits.body_bytes_max})
    assert (await relay.states(job))[-1] == ("completed", "poll")
    return [job]


async def depth(relay, limits):
    most = limits.json_depth_max
    for levels in (most + 1, limits.body_bytes_max // 3):
        assert_refused(await create(relay, "deep", request_with(nested(levels - 2))), 400, "json_depth_max")
        assert (await relay.post_webhook(prediction_with(b"deep", nested(levels - 1)))).status_code == 200
    job = await completed(relay, await create(relay, "deep", request_with(nested(most - 2))))

    outputs = []
    for levels in (most, most + 1):
        held = await relay.held()
        prediction = relay.sim.predictions[held.provider_job_id]
        prediction.script = replace(prediction.script, output=json.loads(nested(levels)))
        await relay.sim.finish()
        outputs.append(await relay.ended(held))
    assert outputs[0].output == json.loads(nested(most))
    assert outputs[1].output == json.loads(b"[" * most + b"null" + b"]" * most)
    return [job, *outputs]


async def signature_age(relay, limits):
    body, most = prediction_with(b"aged", b"0"), limits.signature_age_seconds_max

    def signed(age):
        return relay.post_webhook(body, headers=relay.sim.webhook_headers(body, time.time() - age))

    for sign in (1, -1):
        assert (await signed(sign * (most - 20))).status_code == 200
        for age in (most + 20, 10**9):
            assert_refused(await signed(sign * age), 401, "signature_age_seconds_max")
    assert len([it for it in await relay.records("provider-events") if it.key() == b"replicate:aged"]) == 2
    return []


async def files_a_job(relay, limits):
    most = limits.job_files_max
    counts, downloads = (most, most + 1, FAR * most), len(relay.calls("download"))
    jobs = [await relay.ended(await relay.submit({"files": count, "file_bytes": 1000}), 300) for count in counts]
    assert {(job.state, len(job.output_assets)) for job in jobs} == {("completed", most)}
    assert [len(job.files_lost) for job in jobs] == [0, 1, 1] and "job_files_max" in jobs[1].files_lost[0].message
    assert len(relay.calls("download")) - downloads == 3 * most
    return jobs


async def file_size(relay, limits):
    most = limits.file_bytes_max

    async def serve(request):
        response = web.StreamResponse()
        response.content_length = int(request.query["announce"]) if request.query else None
        await response.prepare(request)
        for _ in range(int(request.path[1:]) // len(BLOCK)):
            await response.write(BLOCK)
        return response

    async def copy(path):
        return await relay.ended(await relay.submit({"output": host.url + path}), SECONDS_MAX)

    async with Endpoint(serve) as host:
        refused = [await copy(it) for it in (f"/{most}?announce={most + 1}", f"/{FAR * most}")]
        job = await copy(f"/{most}")
    for it in refused:
        assert_rejected(it, "file_bytes_max")
    assert [asset.size for asset in job.output_assets] == [most]
    await relay.http.delete(f"/v1/jobs/{job.job_id}")

    async def blocks():
        for _ in range(most // len(BLOCK)):
            yield BLOCK

    await assert_cut_off(relay, "/v1/files", "file_bytes_max")
    upload = (await relay.http.post("/v1/files", content=blocks(), timeout=SECONDS_MAX)).json()
    assert upload["size"] == most
    await relay.http.delete(upload["url"])

    async def is_swept():
        return not await relay.unfinished() and not {upload["key"], job.output_assets[0].key} & set(
            await relay.objects()
        )

    await eventually(is_swept, 60)
    return [*refused, job]


CHECKS = [request_bodies, webhook_bodies, depth, signature_age, files_a_job, file_size]


@pytest.mark.parametrize(
    ("settings", "checks"),
    [
        pytest.param(SMALL, CHECKS, id="small"),
        *(pytest.param({}, [it], id=it.__name__, marks=pytest.mark.long) for it in CHECKS),
    ],
)
async def test_just_under_passes_far_over_is_refused_and_nothing_is_lost(idle_relay, settings, checks):
    relay = idle_relay
    relay.configure(settings | {"timing.poll_first_with_webhooks_seconds": 1, "timing.lease_seconds": None})
    node = await relay.spawn(command=CAPPED)
    async with asyncio.timeout(SECONDS_MAX):
        jobs = [job for check in checks for job in await check(relay, relay.settings.limits)]
        jobs.append(await relay.run())

    assert jobs[-1].state == "completed" and node.running and "Traceback" not in node.log.read_text()
    announced = [event["subject"] for event in await relay.completions(len(jobs))]
    assert sorted(announced) == sorted(job.job_id for job in jobs) and len(relay.sim.bills) == len(jobs)
