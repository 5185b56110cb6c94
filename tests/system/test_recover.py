import asyncio
import json
import subprocess

import pytest

from jobrelay.client import ApiError, AsyncClient, calls
from jobrelay.ledger.routes import held_with_fallback
from jobrelay.operations.setup import open_database
from jobrelay.schemas import events
from jobrelay.sim.fal import FalSim
from jobrelay.sim.openai import OpenAISim
from jobrelay.sim.replicate import ReplicateSim
from tests.support.kafka_faults import delete_topic
from tests.support.relay import MODEL, without
from tests.support.waiting import each_at_once, eventually


async def dump(relay):
    command = [relay.cluster.postgres.program("pg_dump"), "--no-owner", relay.database_url]
    return (await asyncio.to_thread(subprocess.run, command, capture_output=True, check=True)).stdout


async def restore(relay, backup):
    await relay.stop_all()
    await relay.sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    command = [relay.cluster.postgres.program("psql"), "-v", "ON_ERROR_STOP=1", relay.database_url]
    await asyncio.to_thread(subprocess.run, command, input=backup, capture_output=True, check=True)
    await relay.sql("UPDATE publisher SET held_until = now()")  # Its holder has stopped.


async def halted(relay):
    return (await relay.http.get("/readyz")).json().get("publisher") == "halted"


async def recover(relay):
    return json.loads((await relay.command("recover", "--json")).stdout)


def request(relay, number, client=None, **script):
    job_input = {"n": number, "sim": {"file_bytes": 1000, **script}}
    return (client or relay.client).submit("replicate", MODEL, job_input, key=f"k{number}")


@pytest.mark.long
async def test_recover_brings_a_thousand_jobs_back(relay):
    jobs = await relay.assert_promises([await request(relay, number) for number in range(5)])
    backup = await dump(relay)
    jobs = await relay.assert_promises(jobs + await each_at_once(lambda it: request(relay, it), range(5, 1005)))

    await restore(relay, backup)
    assert (await recover(relay))["jobs_imported"] == 1000
    await relay.start()
    assert await each_at_once(lambda it: request(relay, it), range(1005)) == jobs
    assert (await relay.http.get(jobs[-1].output[0])).status_code == 200
    await relay.assert_promises([*jobs, await request(relay, "new")])
    assert "nothing was done" in (await relay.command("recover")).stderr


async def test_jobs_in_every_phase_at_the_backup_are_paid_and_announced_once(idle_relay):
    relay = idle_relay
    relay.configure({"timing.poll_first_with_webhooks_seconds": 0.5})
    await relay.start(without("publisher", "submitter"))
    publisher, submitter = await relay.start(["publisher"]), await relay.start(["submitter"])
    ends_later, stays_open, erased_later = await relay.held(), await relay.held(), await relay.run()
    await publisher.stop()
    unpublished = await relay.run()
    await submitter.stop()
    sent_later, never_sent = await relay.submit(), await relay.submit(source={"id": "doc", "version": 1})
    backup = await dump(relay)

    await relay.sql("UPDATE tasks SET due_at = now() + interval '1 day' WHERE job_id = %s", never_sent.job_id)
    await relay.start(["publisher", "submitter"])
    await relay.sim.finish(ends_later.provider_job_id)
    announced = await relay.all_ended([ends_later, sent_later, unpublished])
    new_and_open = await relay.held()
    await relay.client.send(calls.erase_job(erased_later.job_id))
    await eventually(lambda: tombstone_published(relay))

    await restore(relay, backup)
    await relay.start(without("publisher"))
    repeat = ("replicate", MODEL, relay.sim.predictions[new_and_open.provider_job_id].input)
    async with AsyncClient(relay.url, relay.api_key, retry_seconds=0) as impatient:
        with pytest.raises(ApiError, match="The ledger is being"):
            await impatient.submit(*repeat, key=new_and_open.request_key)

    await relay.start(["publisher"])
    assert await relay.all_ended(announced) == announced
    assert (await relay.client.submit(*repeat, key=new_and_open.request_key)).job_id == new_and_open.job_id
    assert (await relay.client.get(erased_later.job_id)).erased_at
    await relay.resolve(await relay.review("no_proof"), "resend")
    await relay.sim.finish()
    await relay.assert_promises([*announced, stays_open, new_and_open, never_sent, erased_later])


ROUTE = f"""
[routes.paint]
targets = [
    {{ provider = "replicate", model = "{MODEL}" }},
    {{ provider = "fal", model = "fal-ai/flux/schnell", fallback = true, output = "$.images[*].url" }},
]
shadow = {{ provider = "fal", model = "fal-ai/flux/dev", share = 1, jobs_per_day_max = 10 }}
"""


@pytest.mark.parametrize(
    ("kind", "shown_by", "account"),
    [
        (ReplicateSim, "an earlier webhook", {}),
        (ReplicateSim, "a later webhook", {}),
        (ReplicateSim, "the list", {}),
        # This provider has no list of responses. Its one webhook comes at the end, and names only its own id.
        (OpenAISim, "an earlier webhook", {}),
        (OpenAISim, "a later webhook", {}),
        (OpenAISim, "a later webhook", {"adopt_into": "default"}),
    ],
)
async def test_a_fallback_that_neither_the_ledger_nor_the_topics_know_of_is_followed(
    idle_relay, kind, shown_by, account
):
    relay = idle_relay
    spare = await relay.add_account("spare", kind(webhook_url=f"{relay.url}/webhooks/spare"), **account)
    relay.use_file(
        f'[routes.paint]\ntargets = [{{ provider = "replicate", model = "{MODEL}" }},'
        f' {{ provider = "spare", model = "{spare.model}", fallback = true }}]'
    )
    relay.configure({"timing.poll_first_with_webhooks_seconds": 0.5})
    await relay.start(without("submitter", "publisher", "poller"))
    publisher = await relay.start(["publisher"])
    job = await relay.client.submit_to_route("paint", spare.job_input({"hold": "starting"}), key="falls back")
    await publisher.stop()
    backup = await dump(relay)
    relay.sim.faults.fail_next = {"create": [422]}
    await relay.start(["submitter"])
    await relay.when(job, lambda now: now.provider_job_id)
    if shown_by == "an earlier webhook" and kind is OpenAISim:
        await spare.finish()
    elif shown_by == "an earlier webhook":
        await spare.start(*spare.jobs)
        await relay.when(job, lambda now: now.state == "running")

    await restore(relay, backup)
    assert json.loads((await relay.command("recover", "--force", "--json")).stdout)["creates_made_uncertain"] == 1
    if shown_by != "the list":
        await relay.sql("UPDATE publisher SET orphans_since = NULL")
    await relay.restart()
    await spare.finish(webhook=shown_by == "a later webhook")
    job = await relay.ended(job)
    assert (job.state, job.provider, len(job.output_assets)) == ("completed", "spare", 1)
    assert (len(relay.sim.bills), len(spare.bills), await relay.reviews()) == (0, 1, [])
    assert await relay.sql("SELECT job_id FROM jobs") == [(job.job_id,)]


async def test_routed_shadow_and_chained_jobs_come_back_and_are_paid_once(idle_relay):
    relay = idle_relay
    fal = await relay.add_account("fal", FalSim())
    relay.use_file(ROUTE)
    relay.configure({"timing.poll_first_with_webhooks_seconds": 0.5})

    def paint(key, hold=False, **options):
        return relay.client.submit_to_route("paint", {"prompt": key, "sim": {"hold": hold}}, key=key, **options)

    async def shadows():
        return [job async for job in relay.client.each(calls.jobs(shadows=True))]

    await relay.start(without("submitter"))
    falls_back = await paint("falls back", hold=True)
    backup = await dump(relay)
    relay.sim.faults.fail_next = {"create": [422]}
    await relay.start(["submitter"])
    await relay.when(falls_back, lambda now: now.state == "running")
    shadowed = await relay.ended(await paint("shadowed", shadow_safe=True))
    [shadow] = await relay.all_ended(await shadows())
    chain = ("replicate", MODEL, {"image": {"$after": "$.output[0]"}})
    waiting = await relay.client.submit(*chain, key="waiting", after=falls_back.job_id)
    chained = await relay.ended(await relay.client.submit(*chain, key="chained", after=shadowed.job_id))
    await relay.completions(2)

    await restore(relay, backup)
    await relay.sql("UPDATE publisher SET halted = 'restored'")
    await relay.sql("INSERT INTO rate_limits (provider, calls) VALUES ('replicate', 'create') ON CONFLICT DO NOTHING")
    await relay.sql("UPDATE rate_limits SET hold_reason = '402', held_since = now(), held_until = now()")
    async with open_database(relay.settings) as database:
        assert await held_with_fallback(database, "replicate", 10) == []
    await relay.sql("UPDATE rate_limits SET hold_reason = NULL, held_since = NULL, held_until = NULL")

    assert (await recover(relay))["creates_made_uncertain"] == 1
    await relay.restart()
    assert await relay.all_ended([shadowed, chained]) == [shadowed, chained]
    assert await shadows() == [shadow]
    review = await relay.review("no_proof")
    assert review.job_id == waiting.job_id
    await relay.resolve(review, "resend")
    await fal.finish()
    falls_back, waiting = await relay.all_ended([falls_back, waiting])
    assert (falls_back.provider, falls_back.output) == ("fal", [falls_back.output_assets[0].url])
    assert (waiting.state, len(relay.sim.bills), len(fal.bills)) == ("completed", 3, 2)
    announced = sorted(event["subject"] for event in await relay.completions(4))
    assert announced == sorted(job.job_id for job in (falls_back, shadowed, chained, waiting))


async def tombstone_published(relay):
    return any(event["job"]["erased_at"] for event in await relay.events("transitions"))


async def test_a_recreated_marker_topic_halts_until_recover(relay):
    jobs = await relay.assert_promises(await relay.submit_many(3))
    await relay.stop_all()
    await delete_topic(relay, "publisher-markers")
    await relay.command("migrate")
    await relay.start()
    await eventually(lambda: halted(relay))
    await recover(relay)
    await relay.assert_promises([*jobs, await relay.submit()])


async def test_files_that_were_too_many_for_an_event_are_not_swept(idle_relay, monkeypatch):
    relay = idle_relay
    monkeypatch.setattr(events, "EVENT_BYTES_MAX", 4000)
    await relay.start()
    job = await relay.held({"files": 20, "shape": "list", "file_bytes": 1000})
    backup = await dump(relay)
    await relay.sim.finish()
    await relay.completions()

    await restore(relay, backup)
    await recover(relay)
    await relay.start()
    assert "too many for an event" in str(await relay.timeline(job))
    assert await relay.sql("SELECT kind FROM tasks") == []
    assert len(await relay.objects()) == 20
