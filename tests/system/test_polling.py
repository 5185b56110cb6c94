"""The wiring of the schedule, which `tests/unit/test_polling.py` checks in virtual time."""

import asyncio

from jobrelay.sim.fal import FalSim
from jobrelay.sim.faults import Faults
from tests.support.relay import MODEL, without
from tests.support.waiting import eventually

PUT_OFF = "UPDATE tasks SET due_at = now() + interval '1 hour' WHERE kind = 'poll' AND lease_id IS NULL RETURNING 1"


async def test_run_times_outlive_a_restart_and_bring_the_read_beside_webhooks_forward(idle_relay):
    relay = idle_relay
    await relay.start()
    await relay.all_ended(await relay.submit_many(8))

    async def learned():
        await relay.run()  # A survey may miss an end.
        return await relay.sql("SELECT FROM run_times WHERE model = %s AND cardinality(seconds) >= 8", MODEL)

    await eventually(learned)
    await relay.restart({"timing.poll_first_with_webhooks_seconds": 100})

    async def first_wait_is_short():
        job = await relay.held()
        return await relay.sql("SELECT FROM tasks WHERE job_id = %s AND due_at < now() + interval '60 s'", job.job_id)

    await eventually(first_wait_is_short)
    assert await relay.sql("SELECT count(awaited_until) FROM jobs") == [(0,)]


async def test_a_caller_who_waits_brings_reads_forward_and_passes_a_backlog(idle_relay):
    relay = idle_relay
    relay.configure({"public_url": None, "providers.replicate.reads_per_second": 1})
    await relay.start(without("poller"))
    *backlog, job = await relay.submit_many(41, {"hold": True})

    async def all_bound():
        return await relay.sql("SELECT count(provider_job_id) FROM jobs") == [(41,)]

    await eventually(all_bound)
    await relay.sql(PUT_OFF)
    await relay.sql("UPDATE tasks SET due_at = now() - interval '1 hour' WHERE job_id <> %s", job.job_id)
    await relay.sim.finish((await relay.client.get(job.job_id)).provider_job_id)
    waiting = asyncio.create_task(relay.ended(job))
    await eventually(lambda: relay.sql("SELECT FROM tasks WHERE is_awaited AND due_at < now()"))

    await relay.start(["poller"])
    assert (await waiting).state == "completed"
    assert len(relay.calls("read")) < len(backlog)


async def test_a_status_stream_stands_in_for_reads_while_a_caller_waits(idle_relay):
    relay = idle_relay
    relay.configure({"public_url": None, "timing.poll_first_seconds": 900, "timing.poll_interval_seconds_max": 900})
    fal = await relay.add_account("fal", FalSim(Faults(), 0))
    await relay.start()
    job = await relay.when(await relay.submit({"hold": True}, provider="fal"), lambda it: it.provider_job_id)
    waiting = asyncio.create_task(relay.ended(job))
    await eventually(lambda: relay.sql("SELECT FROM tasks WHERE is_awaited"))
    await relay.http.post(f"/v1/jobs/{job.job_id}/poll")

    await eventually(lambda: any(kind == "stream" for _, kind, _ in fal.calls))
    await fal.finish()
    assert (await waiting).state == "completed"
    assert {status for _, kind, status in fal.calls if kind == "stream"} <= {200, None}


async def test_a_refused_stream_leaves_the_job_to_reads(idle_relay):
    relay = idle_relay
    relay.configure({"public_url": None})
    fal = await relay.add_account("fal", FalSim(Faults(fail_next={"stream": [405] * 100}), 0))
    await relay.start()
    waiting = asyncio.create_task(relay.run({"hold": True}, provider="fal"))
    await eventually(lambda: any(call[1:] == ("stream", 405) for call in fal.calls))
    await fal.finish()
    assert (await waiting).state == "completed"


async def test_a_full_progress_bar_brings_an_old_jobs_next_read_forward(idle_relay):
    relay = idle_relay
    relay.configure({"public_url": None, "timing.poll_interval_seconds_max": 900})
    await relay.start()
    await relay.held({"bar_seconds": 0.01})
    await relay.sql("UPDATE operations SET sent_at = sent_at - interval '1 hour'")

    # The backoff alone would wait for 12 minutes or more.
    waits = "SELECT FROM tasks WHERE lease_id IS NULL AND due_at - read_at BETWEEN interval '70 s' AND interval '80 s'"
    await eventually(lambda: relay.sql(waits))


async def test_a_facade_read_that_finds_the_end_has_it_recorded(idle_relay):
    relay = idle_relay
    relay.configure({"public_url": None})
    await relay.start()
    job = await relay.held()
    await eventually(lambda: relay.sql(PUT_OFF))
    await relay.sim.finish()

    async def succeeded():
        return (await relay.http.get(f"/replicate/v1/predictions/{job.job_id}")).json()["status"] == "succeeded"

    await eventually(succeeded)
