import asyncio
import json
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from minio.versioningconfig import VersioningConfig

from jobrelay.client import ApiError, calls
from jobrelay.ledger import reads
from jobrelay.ledger.corrections import make_correction
from jobrelay.ledger.ledger import Ledger
from jobrelay.schemas.observation import Observation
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
    await relay.published()
    last = (await relay.events("transitions"))[-1]
    assert last["job"]["erased_at"] and SECRET not in str(last)
    assert (len(relay.sim.bills), len(await relay.events())) == (1, 1)


@pytest.mark.parametrize("phase", ["sending", "running", "copying"])
async def test_erasing_an_open_job_cancels_it(relay, phase):
    launch, erased = relay.sim.lifecycle.launch, asyncio.Event()

    async def launch_once_erased(prediction):
        await erased.wait()
        await launch(prediction)

    if phase == "sending":
        relay.sim.lifecycle.launch = launch_once_erased
    relay.sim.faults.stalled_file = 1
    job = await relay.submit({"hold": phase != "copying"})
    await relay.when(
        job, lambda it: it.waiting.on == {"sending": "create_reply", "running": "provider", "copying": "files"}[phase]
    )
    await relay.client.send(calls.erase_job(job.job_id))
    erased.set()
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


async def failed(relay, key="k"):
    job_input = {"prompt": SECRET, "sim": {"hold": True}}
    job = await relay.client.submit("replicate", MODEL, job_input, key=key, metadata={"a": SECRET})
    await relay.client.cancel(job.job_id)
    return await relay.ended(job)


async def failed_again(relay, job):
    retry = await relay.client.send(calls.steer(job.job_id, "retry"))
    await relay.client.cancel(retry.job_id)
    return await relay.ended(retry)


async def test_erasing_any_try_of_a_request_erases_them_all(relay):
    spared = await relay.run()
    for asked in range(3):
        tries = [await failed(relay, f"key {asked}")]
        for _ in range(2):
            tries.append(await failed_again(relay, tries[-1]))
        assert (await relay.client.send(calls.erase_job(tries[asked].job_id))).jobs_erased == 3
        assert SECRET not in await ledger_text(relay)
    assert await relay.client.get(spared.job_id) == spared


async def test_retention_spares_a_young_retry_and_a_request_still_reaches_it(relay):
    old = await failed(relay)
    young = await failed_again(relay, old)
    await relay.sql("UPDATE jobs SET finished_at = now() - interval '400 days' WHERE job_id = %s", old.job_id)
    await relay.restart({"retention.jobs_days": 30})
    await relay.when(old, lambda it: it.erased_at)
    assert (await relay.client.get(young.job_id)).metadata == {"a": SECRET}

    assert (await relay.client.send(calls.erase_job(old.job_id))).jobs_erased == 1
    assert SECRET not in await ledger_text(relay)


@pytest.mark.parametrize("order", [("erase", "retry"), ("retry", "erase")], ids=" then ".join)
async def test_a_retry_that_races_an_erasure_is_erased_too(relay, order):
    job = await failed(relay)
    requests = {"erase": calls.erase_job(job.job_id), "retry": calls.steer(job.job_id, "retry")}
    await relay.stop_all()
    await relay.start(["api"])  # No worker joins the queue for the lock.
    sent = {}

    async def all_wait():
        query = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
        return await relay.sql(query) == [(len(sent),)]

    async with relay.holding_locks("SELECT FROM jobs FOR UPDATE"):
        for name in order:
            sent[name] = asyncio.create_task(relay.client.send(requests[name]))
            await eventually(all_wait)
    receipt, retry = await asyncio.gather(sent["erase"], sent["retry"], return_exceptions=True)

    if order[0] == "erase":
        assert (receipt.jobs_erased, retry.code) == (1, "job_erased")
    else:
        assert (receipt.jobs_erased, retry.retry_of) == (2, job.job_id)
    assert await relay.sql("SELECT state, erased_at IS NOT NULL FROM jobs") == [("canceled", True)] * 2
    assert SECRET not in await ledger_text(relay) and await relay.sql("SELECT FROM tasks WHERE kind = 'submit'") == []


async def test_erasure_reaches_a_correction(relay):
    job = await relay.run({"output": SECRET})
    ledger = Ledger(relay.settings, {})
    await ledger.database.open()
    try:
        record = (await reads.load_jobs(ledger.database, [job.job_id]))[job.job_id]
        result = Observation(job.provider_job_id, "succeeded", "completed", output=f'"{SECRET} too"')
        corrected = await make_correction(ledger, record, SimpleNamespace(result=result))
    finally:
        await ledger.database.close()
    assert (await relay.client.wait(corrected, 60)).output == f"{SECRET} too"
    assert (await relay.client.send(calls.erase_job(job.job_id))).jobs_erased == 2
    assert SECRET not in await ledger_text(relay)


async def test_erasure_leaves_no_version_in_a_versioned_bucket(idle_relay, s3_server):
    relay, client = idle_relay, s3_server.client()
    await relay.use_s3(s3_server)
    client.set_bucket_versioning(relay.name, VersioningConfig("Enabled"))
    await relay.start()
    job = await relay.run({"logs_bytes": 400_000})
    upload = (await relay.http.post("/v1/files", content=b"an upload")).json()

    def versions():
        return [it.object_name for it in client.list_objects(relay.name, recursive=True, include_version=True)]

    assert {name.partition("/")[0] for name in versions()} == {"assets", "inbox"}
    await relay.client.send(calls.erase_job(job.job_id))
    await relay.client.send(calls.erase_upload(upload["asset_id"]))
    await eventually(lambda: not versions())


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
