import json
from datetime import UTC, datetime, timedelta

import pytest

from jobrelay.client import ApiError, calls
from tests.support.relay import MODEL
from tests.support.waiting import eventually

SECRET = "private-matter"


async def ledger_text(relay):
    tables = await relay.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'public' AND tablename <> 'outbox'")
    return str([await relay.sql(f"SELECT * FROM {table}") for (table,) in tables])


async def store_is_empty(relay):
    return not await relay.objects() and not await relay.objects("inbox/")


async def test_erasure_leaves_a_tombstone_that_nothing_revives(relay_on_each_store):
    relay = relay_on_each_store
    script = {"logs_bytes": 400_000, "output": {"text": SECRET, "file": f"data:text/plain,{SECRET}"}}

    def submit():
        return relay.client.submit(
            "replicate", MODEL, {"prompt": SECRET, "sim": script}, key="k", metadata={"a": SECRET}
        )

    job = await relay.ended(await submit())
    hook = relay.sim.predictions[job.provider_job_id].webhook
    for path in (hook, "/webhooks/replicate"):
        await relay.post_webhook({"id": job.provider_job_id, "status": 7, "input": SECRET}, path)
    link = await relay.client.send(calls.link(job.output_assets[0].asset_id))

    async def both_kept():
        return await relay.sql("SELECT count(*) FROM dead_letters") == [(2,)]

    await eventually(both_kept)
    assert SECRET in await ledger_text(relay) and await relay.objects("inbox/")

    receipt = await relay.client.send(calls.erase_job(job.job_id))
    assert (receipt.jobs_erased, receipt.files_erased) == (1, 1)
    assert timedelta(days=90) < receipt.kafka_copies_expire_at - datetime.now(UTC) <= timedelta(days=91)
    assert (await relay.client.send(calls.erase_job(job.job_id))).jobs_erased == 0
    await eventually(lambda: store_is_empty(relay))
    assert [(await relay.http.get(url)).status_code for url in (link.url, job.output["file"])] == [404, 404]

    await relay.sim.send_webhook(job.provider_job_id, "failed", error=SECRET)
    await relay.post_webhook({"status": SECRET}, hook)
    await relay.command("replay", "--apply")
    for again in (submit(), relay.client.send(calls.steer(job.job_id, "retry"))):
        with pytest.raises(ApiError, match="was erased"):
            await again
    await eventually(lambda: store_is_empty(relay))
    tombstone = await relay.client.get(job.job_id)
    assert (tombstone.state, tombstone.output, tombstone.metadata, bool(tombstone.erased_at)) == (
        "completed",
        None,
        {},
        True,
    )
    assert SECRET not in await ledger_text(relay)
    last = (await relay.events("transitions"))[-1]
    assert last["job"]["erased_at"] and SECRET not in str(last)
    assert (len(relay.sim.bills), len(await relay.events())) == (1, 1)


@pytest.mark.parametrize("phase", ["sending", "running", "copying"])
async def test_erasing_an_open_job_cancels_it(relay, phase):
    relay.sim.faults.update({"slow_create": float(phase == "sending"), "slow_seconds": 1, "stalled_file": 1})
    job = await relay.submit({"hold": phase != "copying"})
    await relay.when(
        job, lambda it: it.waiting.on == {"sending": "create_reply", "running": "provider", "copying": "files"}[phase]
    )
    await relay.client.send(calls.erase_job(job.job_id))
    relay.sim.faults.stalled_file = 0

    await eventually(lambda: [it for it in relay.sim.predictions.values() if it.status in ("canceled", "succeeded")])
    (event,) = await relay.completions()
    assert (event["data"]["state"], event["data"]["output"]) == ("canceled", None)
    await relay.restart()  # A stop waits for the copy.
    await eventually(lambda: store_is_empty(relay))


async def test_the_command_erases_a_source_or_a_tenant_and_no_more(relay):
    alice = relay.client_with(key := await relay.new_key("alice"))
    doc = [await relay.run(client=alice, source={"id": "doc", "version": version}) for version in (1, 2)]
    others = await relay.all_ended(await relay.submit_many(520, {"file_bytes": 500}, client=alice))
    await relay.http_with(key).post("/v1/files", content=b"an upload")
    spared = await relay.run(source={"id": "doc", "version": 1})

    await relay.command("erase", "--tenant", "alice", expect=1)  # Nobody confirmed.
    done = await relay.command("erase", "--tenant", "alice", "--source-id", "doc", "--yes", "--json")
    assert json.loads(done.stdout)["jobs_erased"] == len(doc)
    with pytest.raises(ApiError, match="was erased"):
        await alice.send(calls.current("doc"))
    receipt = json.loads((await relay.command("erase", "--tenant", "alice", "--yes", "--json")).stdout)
    assert (receipt["jobs_erased"], receipt["files_erased"]) == (len(others), len(others) + 1)

    async def only_the_spared():
        return await relay.objects() == [spared.output_assets[0].key]

    await eventually(only_the_spared)


async def test_nothing_ages_out_unless_retention_is_set(relay):
    old, young = await relay.run(), await relay.run()
    await relay.http.post("/v1/files", content=b"an upload")
    await relay.sql("UPDATE jobs SET finished_at = now() - interval '400 days' WHERE job_id = %s", old.job_id)
    await relay.sql("UPDATE assets SET uploaded_at = now() - interval '400 days' WHERE job_id IS NULL")
    await relay.restart()
    newest = await relay.run()
    assert len(await relay.objects()) == 4

    await relay.restart({"retention.jobs_days": 30, "retention.uploads_days": 30})

    async def only_the_young():
        return await relay.objects() == sorted(job.output_assets[0].key for job in (young, newest))

    await eventually(only_the_young)
    assert (await relay.client.get(old.job_id)).erased_at


async def test_a_setting_keeps_inputs_and_logs_out_of_the_topics(idle_relay):
    relay = idle_relay
    relay.configure({"kafka.keep_inputs": "false"})
    await relay.start()
    job = await relay.client.submit("replicate", MODEL, {"prompt": SECRET, "sim": {"hold": True}}, key="k")
    job = await relay.when(job, lambda it: it.state == "running")
    await relay.sim.send_webhook(job.provider_job_id, logs=SECRET)
    await relay.post_webhook({"input": SECRET})
    await relay.sim.finish()
    await relay.assert_promises([job])
    for stream in ("provider-events", "transitions", "completions"):
        assert SECRET not in str(await eventually(lambda stream=stream: relay.events(stream)))
