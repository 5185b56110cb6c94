"""Faults of creates, reads and cancels."""

import asyncio
from datetime import UTC, datetime

import httpx
import pytest

from jobrelay.sim.faults import Faults
from jobrelay.sim.replicate import ReplicateSim


async def outcome(call):
    try:
        return (await call).status_code
    except httpx.RemoteProtocolError:
        return None


@pytest.mark.parametrize(
    ("fault", "value", "status", "bills"),
    [
        ("lost_create_reply", 1, None, 1),
        ("create_5xx", 1, 503, 0),
        ("create_5xx_after", 1, 502, 1),
        ("create_429", 1, 429, 0),
        ("throttled_models", ("acme/painter",), 429, 0),
        ("account_status", 401, 401, 0),
        ("account_status", 402, 402, 0),
        ("account_status", 403, 403, 0),
    ],
)
async def test_what_a_failed_create_answers_and_bills(sim, caller, fault, value, status, bills):
    setattr(sim.faults, fault, value)
    assert await outcome(caller.create()) == status
    assert [call[1:] for call in sim.calls] == [("create", status)]
    assert (len(sim.bills), sim.injected) == (bills, {fault: 1})
    assert (await caller.get("/predictions")).status_code == 200


async def test_a_slow_create_is_billed_and_runs_although_its_caller_leaves(sim, caller, until):
    sim.faults.update({"slow_create": 1, "slow_seconds": 600})
    call = asyncio.create_task(caller.create(hold=True))
    await until(lambda: sim.bills)
    assert call.cancel()
    await sim.finish()
    assert (await caller.read(sim.bills[0][0]))["status"] == "succeeded"
    assert sim.calls[0][1:] == ("create", None)


async def test_the_wait_of_a_429_is_in_the_body_or_the_header(sim, caller):
    sim.faults.update({"create_429": 1, "retry_after_seconds": 8})
    reply = await caller.create()
    assert (reply.json()["retry_after"], reply.headers.get("Retry-After")) == (8, None)
    sim.faults.retry_after_header = True
    reply = await caller.create()
    assert (reply.json().get("retry_after"), reply.headers["Retry-After"]) == (None, "8")


async def test_the_limiter_allows_a_burst_and_refills(sim, caller):
    sim.faults.update({"creates_per_second": 0.001, "create_burst": 2})
    replies = [await caller.create() for _ in range(3)]
    assert [reply.status_code for reply in replies] == [201, 201, 429]
    assert 800 < replies[2].json()["retry_after"] <= 1000
    sim.faults.creates_per_second = 1e9
    assert (await caller.create()).status_code == 201


@pytest.mark.parametrize(("fault", "status"), [("read_429", 429), ("read_5xx", 503)])
async def test_read_faults(sim, caller, fault, status):
    setattr(sim.faults, fault, 1)
    id = (await caller.start())["id"]
    assert (await caller.get(f"/predictions/{id}")).status_code == status
    assert sim.predictions[id].reads == 1


async def test_a_cancel_hangs_until_the_fault_is_lifted(sim, caller, until):
    sim.faults.hanging_cancel = 1
    id = (await caller.start(hold=True))["id"]
    call = asyncio.create_task(caller.post(f"/predictions/{id}/cancel"))
    await until(lambda: sim.predictions[id].cancels)
    assert (await caller.read(id))["status"] == "processing"
    assert not call.done()
    sim.faults.hanging_cancel = 0
    assert (await call).json()["status"] == "canceled"


async def test_fail_next_answers_in_order_and_acts_before_it_hangs_up(sim, caller):
    id = (await caller.start(hold=True))["id"]
    calls = {
        "create": lambda: caller.create(),
        "read": lambda: caller.get(f"/predictions/{id}"),
        "list": lambda: caller.get("/predictions"),
        "cancel": lambda: caller.post(f"/predictions/{id}/cancel"),
    }
    sim.faults.fail_next = {kind: [500, 429, 0] for kind in calls}
    for call in calls.values():
        assert [await outcome(call()) for _ in range(3)] == [500, 429, None]
    assert (len(sim.bills), sim.predictions[id].status) == (2, "canceled")
    assert [await outcome(call()) for call in calls.values()] == [201, 200, 200, 200]


async def test_one_seed_gives_the_same_faults_in_any_order(caller_of):
    async def run(seed, numbers):
        faults = Faults(create_5xx=0.3, lost_create_reply=0.3, read_5xx=0.5)
        async with ReplicateSim(faults, seed) as sim, caller_of(sim) as caller:
            seen = {n: [await outcome(caller.create(input={"n": n})) for _ in range(2)] for n in numbers}
            for id, given in sim.bills:
                seen[given["n"]].append(await outcome(caller.get(f"/predictions/{id}")))
            return seen, set(sim.predictions)

    first, first_ids = await run(7, range(25))
    again, other_ids = await run(7, reversed(range(25)))
    assert first == again != (await run(8, range(25)))[0]
    assert {status for statuses in first.values() for status in statuses} == {200, 201, 503, None}
    assert any(statuses[0] != statuses[1] for statuses in first.values())
    assert not first_ids & other_ids


async def test_a_stop_does_not_wait_for_a_request_that_hangs(caller_of, until):
    async with ReplicateSim(Faults(slow_create=1, slow_seconds=600)) as sim:
        caller = caller_of(sim)
        call = asyncio.create_task(outcome(caller.create()))
        await until(lambda: sim.bills)
    assert await call is None
    await caller.aclose()


async def test_a_clock_that_is_off_and_an_altered_echo(sim, caller):
    sim.faults.update({"clock_offset_seconds": -45, "altered_input": True})
    sent = {"image": "data:image/png;base64,AAAA", "hf_token": "secret"}
    read = await caller.read((await caller.create(input=sent, immediate=True)).json()["id"])
    for name in ("created_at", "completed_at"):
        assert 45 <= (datetime.now(UTC) - datetime.fromisoformat(read[name])).total_seconds() < 75
    del read["input"]["sim"]
    assert read["input"] == {"num_outputs": 1, "image": "data:image/png;base64,...", "hf_token": "[REDACTED]"}


@pytest.mark.parametrize(
    ("faults", "status", "start"),
    [({"outage": 503}, 503, "<"), ({"gateway_403": "html"}, 403, "<"), ({"gateway_403": "text"}, 403, "error code")],
)
async def test_a_gateway_answers_every_call_in_its_own_format(sim, caller, faults, status, start):
    sim.faults.update(faults)
    for answer in (await caller.create(), await caller.get("/predictions"), await caller.get("/account")):
        assert (answer.status_code, answer.text[: len(start)], sim.bills) == (status, start, [])
