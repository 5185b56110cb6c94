"""Standing endpoints, and callbacks that are sent again."""

import asyncio
import json
import threading
from collections import Counter
from datetime import UTC, datetime

import pytest
from aiohttp import web

from jobrelay.client import ApiError, calls
from jobrelay.client.callbacks import verify_callback
from jobrelay.schemas.errors import SettingsError
from jobrelay.workers.notifier import CALLS_PER_HOST
from tests.support.console import Person
from tests.support.endpoint import Endpoint
from tests.support.relay import MODEL
from tests.support.waiting import eventually

LONG_AGO = datetime(2020, 1, 1, tzinfo=UTC)
TEXT = {"shape": "text"}
SHADOWED = f"""
[routes.shadowed]
targets = [{{ provider = "replicate", model = "{MODEL}" }}]
shadow = {{ provider = "replicate", model = "acme/other", share = 1, jobs_per_day_max = 10 }}
shadow_safe = true
"""


async def accept(request):
    return web.Response()


async def delivered(relay, endpoint):
    """The path and the job of each callback since the last time, once nothing is left to do."""

    async def is_at_rest():
        return not await relay.sql("SELECT FROM tasks WHERE kind <> 'sweep'")

    await eventually(is_at_rest)
    requests, endpoint.requests = endpoint.requests, []
    return Counter((path, json.loads(body)["subject"]) for path, _, body in requests)


def once_each(path, *jobs):
    return Counter((path, job.job_id) for job in jobs)


async def test_a_standing_endpoint_gets_ends_and_gets_them_again_by_time_tenant_and_state(idle_relay):
    relay = idle_relay
    relay.use_file(SHADOWED)
    async with Endpoint(accept) as endpoint:
        relay.configure({"callbacks.private_hosts": "127.0.0.1", "tenants.alice.callback_url": f"{endpoint.url}/old"})
        await relay.start()
        key = await relay.new_key("alice")
        alice = relay.client_with(key)
        first, failed, erased = [await relay.run(it, client=alice) for it in (TEXT, {"status": "failed"}, TEXT)]
        routed = await relay.ended(await alice.submit_to_route("shadowed", {}, key="routed"))
        own = await relay.run(client=alice, callback_url=f"{endpoint.url}/own")
        other, silent = await relay.run(callback_url=f"{endpoint.url}/other"), await relay.run()
        others = once_each("/own", own) + once_each("/other", other)
        assert await delivered(relay, endpoint) == once_each("/old", first, failed, erased, routed) + others

        await alice.send(calls.erase_job(erased.job_id))
        await relay.restart({"tenants.alice.callback_url": f"{endpoint.url}/new?token=hidden"})
        hers = once_each("/new", first, failed, routed) + once_each("/own", own)
        for client, call, expected in [
            (alice, calls.resend_callbacks(LONG_AGO), hers),
            (relay.client, calls.resend_callbacks(LONG_AGO), hers + once_each("/other", other)),
            (relay.client, calls.resend_callbacks(LONG_AGO, tenant="default"), once_each("/other", other)),
            (alice, calls.resend_callbacks(LONG_AGO, state=["failed", "canceled"]), once_each("/new", failed)),
            (alice, calls.resend_callbacks(failed.finished_at, own.finished_at), once_each("/new", failed, routed)),
        ]:
            call.query["limit"] = 2
            assert sorted([it async for it in client.each(call)]) == sorted(job_id for _, job_id in expected)
            assert await delivered(relay, endpoint) == expected

        command = ("jobs", "resend-callbacks", "--since", "1h", "--tenant", "alice", "--dry-run", "--json")
        assert json.loads((await relay.command(*command)).stdout)["callbacks"] == 4
        assert not await delivered(relay, endpoint)

        await alice.send(calls.steer(first.job_id, "resend-callback"))
        ((_, headers, body),) = await eventually(lambda: endpoint.requests)
        assert verify_callback((await alice.send(calls.callback_secret())).secret, headers, body).data == first
        await delivered(relay, endpoint)

    assert sum(event.kind == "callback" for event in (await relay.timeline(first)).events) == 4
    page = (await (await Person.log_in(relay, key)).http.get(f"/console/jobs/{first.job_id}")).text
    assert "Resend callback" in page and "delivered on try 1" in page and "token=hidden" not in page
    for job in (erased, silent):
        with pytest.raises(ApiError, match="has a callback"):
            await relay.client.send(calls.steer(job.job_id, "resend-callback"))


async def test_a_bad_request_to_resend_names_its_cause(tenant):
    since = {"since": "2020-01-01T00:00Z"}
    for query, cause in [
        ({}, "since"),
        ({"since": "2020-01-01T00:00"}, "timezone"),
        (since | {"until": "2019-01-01T00:00Z"}, "later"),
        (since | {"state": "running"}, "completed"),
        (since | {"cursor": f"0Z-job_{'0' * 26}"}, "cursor"),
    ]:
        answer = await tenant.http.post("/v1/callbacks/resend", params=query)
        assert answer.status_code == 400 and cause in answer.json()["detail"], answer.text
    reader = tenant.http_with(await tenant.new_key(tenant.tenant, "subscriber"))
    assert (await reader.post("/v1/callbacks/resend", params=since)).status_code == 403


async def test_a_new_callback_does_not_wait_behind_those_that_are_sent_again(idle_relay):
    relay, turns, backlog = idle_relay, asyncio.Semaphore(0), 4 * CALLS_PER_HOST

    async def answer_in_turn(request):
        await turns.acquire()
        return web.Response()

    async def is_claimed():
        return await relay.sql("SELECT FROM tasks WHERE job_id = %s AND lease_id IS NOT NULL", new.job_id)

    await relay.start()
    await relay.all_ended(await relay.submit_many(backlog, TEXT))
    async with Endpoint(answer_in_turn) as endpoint:
        settings = {"private_hosts": "127.0.0.1", "timeout_seconds": 600}
        relay.configure({f"callbacks.{name}": value for name, value in settings.items()})
        await relay.restart({"tenants.default.callback_url": endpoint.url})
        assert len([it async for it in relay.client.each(calls.resend_callbacks(LONG_AGO))]) == backlog
        await eventually(lambda: len(endpoint.requests) == CALLS_PER_HOST)
        new = await relay.run(TEXT)
        await eventually(is_claimed)  # Although not one of the backlog has been answered.
        for _ in range(backlog + 1):
            turns.release()
        assert list((await delivered(relay, endpoint)).values()) == [1] * (backlog + 1)


async def test_a_standing_endpoint_that_cannot_be_called_stops_the_start(idle_relay):
    idle_relay.configure({"tenants.alice.callback_url": "http://127.0.0.1:1/?token=hidden"})
    earlier = set(threading.enumerate())
    with pytest.raises(SettingsError, match=r"tenants\.alice.*private_hosts") as refusal:
        await idle_relay.start()
    assert "hidden" not in str(refusal.value)
    assert "kafka-reports" not in [it.name for it in set(threading.enumerate()) - earlier]
