import asyncio
from itertools import pairwise

import pytest

from jobrelay.client import ApiError, calls
from tests.support.relay import without
from tests.support.waiting import eventually


def most_in_any(seconds, times):
    return max(sum(start <= time < start + seconds for time in times) for start in times)


async def account(relay):
    return (await relay.client.send(calls.providers())).items[0]


@pytest.mark.parametrize(
    ("seconds", "in_header"), [(2, False), (2, True), pytest.param(8, False, marks=pytest.mark.long)]
)
async def test_the_wait_that_a_429_asks_for_is_kept(relay, seconds, in_header):
    relay.sim.faults.update({"create_429": 1, "retry_after_seconds": seconds, "retry_after_header": in_header})
    first = await relay.submit()
    held = await relay.when(first, lambda it: it.waiting.on == "provider_account")
    assert "429" in held.waiting.last_error
    relay.sim.faults.create_429 = 0

    await relay.assert_promises([first, await relay.submit()])
    creates = relay.calls("create")
    waits = [next_at - at for (at, _, status), (next_at, *_) in pairwise(creates) if status == 429]
    assert len(creates) == len(waits) + 2 and min(waits) >= seconds


@pytest.mark.parametrize(("rate", "count"), [(1, 4), pytest.param(0.1, 10, marks=pytest.mark.long)])
async def test_jobs_share_the_wait_of_a_low_credit_account(idle_relay, rate, count):
    relay = idle_relay
    relay.configure({"providers.replicate.creates_per_second": None})
    relay.sim.faults.creates_per_second = rate
    await relay.start()
    jobs = await relay.assert_promises(await relay.submit_many(count))
    assert {job.state for job in jobs} == {"completed"} and len(relay.calls("create")) <= 3 * count


@pytest.mark.parametrize("status", [401, 402])
async def test_a_refused_account_keeps_its_jobs_probes_and_resumes(relay, status):
    in_flight = await relay.held()
    relay.sim.faults.account_status = status
    jobs = [await relay.when(await relay.submit(), lambda it: it.waiting.on == "provider_account")]
    jobs += await relay.submit_many(30)
    await relay.sim.finish()

    assert (await relay.ended(in_flight)).state == "completed"
    await eventually(lambda: len(relay.calls("create")) >= 4)
    refusals = [call[0] for call in relay.calls("create")[1:]]
    assert most_in_any(0.9, refusals) == 1
    held = await account(relay)
    assert (held.status, held.jobs_unsent + held.jobs_in_flight) == ("held", 31) and str(status) in held.reason

    relay.sim.faults.account_status = None
    assert {job.state for job in await relay.assert_promises([in_flight, *jobs])} == {"completed"}
    assert (await account(relay)).status == "active"


@pytest.mark.long
async def test_three_processes_together_stay_within_the_rates(idle_relay):
    relay = idle_relay
    rates = {"providers.replicate.creates_per_second": 25, "providers.replicate.reads_per_second": 30}
    relay.configure(rates | {"public_url": None})
    await relay.spawn(without("submitter", "poller"))
    await asyncio.gather(*(relay.spawn(["submitter", "poller"]) for _ in range(3)))
    await relay.assert_promises(await relay.submit_many(120, {"run_seconds": 0.3}))

    for kind, rate in (("create", 25), ("read", 30)):
        # A tenth of a second's calls may go at once, and a busy machine bunches a few more.
        assert most_in_any(3, [call[0] for call in relay.calls(kind)]) <= rate * 3.3


async def test_jobs_in_flight_are_capped(idle_relay):
    relay = idle_relay
    relay.configure({"providers.replicate.jobs_in_flight_max": 3})
    await relay.start()
    await relay.start(["submitter"])
    jobs = await relay.submit_many(7, {"hold": True})

    for billed in (3, 6, 7):

        async def all_running(billed=billed):
            return await relay.sql("SELECT count(*) FROM timeline WHERE state = 'running'") >= [(billed,)]

        await eventually(all_running)
        await asyncio.sleep(0.6)  # Time for the submitters to overstep, if they would.
        assert len(relay.sim.bills) == billed
        await relay.sim.finish()
    await relay.assert_promises(jobs)


async def test_a_backlog_does_not_starve_another_tenant(idle_relay):
    relay = idle_relay
    relay.configure({"providers.replicate.creates_per_second": 10})
    await relay.start()
    await relay.submit_many(300, client=relay.client_with(await relay.new_key("bulk")))
    job = await relay.submit(client=relay.client_with(await relay.new_key("small")))
    billed_before = len(relay.sim.bills)
    job = await relay.ended(job)
    assert list(relay.sim.predictions).index(job.provider_job_id) - billed_before < 25


async def test_an_account_can_be_closed_to_other_tenants(idle_relay):
    relay = idle_relay
    relay.configure(relay.account("private", relay.sim) | {"providers.private.tenants": "alice"})
    await relay.start()
    assert (
        await relay.run(provider="private", client=relay.client_with(await relay.new_key("alice")))
    ).state == "completed"
    with pytest.raises(ApiError, match=r"Use one of: replicate\."):
        await relay.submit(provider="private")
