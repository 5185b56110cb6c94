"""Each scenario runs twice. The checker must pass jobrelay as it is, and fail it without the safeguard."""

import asyncio

import psutil
import pytest

from tests.support.nodes import tampered
from tests.support.relay import without
from tests.support.waiting import eventually


async def killed_after_a_kafka_commit(relay, orders):
    await relay.start(without("publisher"))
    job = await relay.run()
    victim = await relay.spawn(["publisher"], command=tampered("kill after publish", *orders))
    await eventually(lambda: not victim.running)
    await relay.spawn(["publisher"], command=tampered(*orders))
    await eventually(lambda: outbox_is_empty(relay))
    return [job]


async def outbox_is_empty(relay):
    return await relay.sql("SELECT count(*) FROM outbox") == [(0,)]


async def a_finalizer_resumes_past_its_lease(relay, orders):
    """The successor skips the file that is recorded, so it numbers its objects differently from the stale worker."""
    await relay.start(without("finalizer"))
    stale = await relay.spawn(["finalizer"], command=tampered("pause before upload", *orders))
    job = await relay.submit({"files": 3, "shape": "list"})
    await eventually(lambda: stale.usage.status() == psutil.STATUS_STOPPED)
    await relay.spawn(["finalizer"], command=tampered(*orders))
    await relay.ended(job)
    stale.resume()
    assert await stale.terminate() == 0
    return [job]


async def killed_while_the_ledger_is_slow(relay, orders):
    relay.configure({"timing.poll_first_with_webhooks_seconds": 600})
    await relay.start(without("processor"))
    victim = await relay.spawn(["processor"], command=tampered(*orders))
    job = await relay.held()
    async with relay.holding_locks("SELECT FROM jobs FOR UPDATE"):
        await relay.sim.finish()
        await eventually(lambda: relay.sql("SELECT FROM pg_locks WHERE NOT granted"))
        await asyncio.sleep(3)  # Offsets are committed every second.
        victim.kill()
    await relay.start(["processor"])
    await relay.http.post(f"/v1/jobs/{job.job_id}/poll")
    return [job]


async def a_receiver_is_killed_while_kafka_is_away(relay, orders):
    await relay.start()
    job = await relay.held()
    await relay.sim.finish(webhook=False)
    relay.configure({"kafka.bootstrap_servers": f"127.0.0.1:{relay.port}"})  # Our own API, which is no broker.
    victim = await relay.spawn(["receiver"], command=tampered(*orders))
    relay.configure({"kafka.bootstrap_servers": relay.cluster.kafka.bootstrap_servers})
    await relay.sim.send_webhook(job.provider_job_id, url=f"{victim.url}/webhooks/replicate")
    victim.kill()
    await relay.http.post(f"/v1/jobs/{job.job_id}/poll")
    return [job]


async def a_create_loses_its_reply(relay, orders):
    await relay.start(without("submitter"))
    await relay.spawn(["submitter"], command=tampered(*orders))
    relay.sim.faults.update({"fail_next": {"create": [0]}})
    # No webhook leaves until the job is bound, since one would also stop a blind resend.
    job = await relay.when(await relay.submit({"hold": "starting"}), lambda it: it.provider_job_id)
    await relay.sim.finish()
    return [job]


async def a_file_host_answers_404_at_first(relay, orders):
    relay.configure({"timing.missing_grace_seconds": None})
    await relay.spawn(command=tampered(*orders))
    relay.sim.faults.update({"file_404": 1, "missing_seconds": 5})
    return [await relay.submit()]


async def an_answer_has_a_link(relay, orders):
    await relay.spawn(command=tampered(*orders))
    return [await relay.submit({"shape": "linked_tokens"})]


@pytest.mark.parametrize("is_removed", [pytest.param(False, marks=pytest.mark.long), True], ids=["kept", "removed"])
@pytest.mark.parametrize(
    ("safeguard", "scenario", "promise"),
    [
        ("marker", killed_after_a_kafka_commit, "P6"),
        pytest.param("fencing", a_finalizer_resumes_past_its_lease, "P5", marks=pytest.mark.long),
        pytest.param("commit_before_ack", killed_while_the_ledger_is_slow, "P2", marks=pytest.mark.long),
        pytest.param("ack_before_answer", a_receiver_is_killed_while_kafka_is_away, "P2", marks=pytest.mark.long),
        ("lookup", a_create_loses_its_reply, "P1"),
        ("patience", a_file_host_answers_404_at_first, "P5"),
        ("reading_of_places", an_answer_has_a_link, "P5"),
    ],
)
async def test_the_checker_fails_without(idle_relay, safeguard, scenario, promise, is_removed):
    jobs = await scenario(idle_relay, [f"remove {safeguard}"] if is_removed else [])
    if is_removed:
        assert promise in await idle_relay.breaches(await idle_relay.all_ended(jobs), settle_seconds=2)
    else:
        await idle_relay.assert_promises(jobs)
