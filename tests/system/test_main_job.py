import asyncio
import hashlib
import io
import secrets

import orjson
import pytest
from PIL import Image

from tests.support.relay import MODEL, without
from tests.support.waiting import eventually

VERSION = "ab" * 32


async def test_a_job_goes_from_the_api_to_a_stored_file_and_one_completion(relay_on_each_store):
    relay = relay_on_each_store
    job = await relay.run(metadata={"order": 7})

    (asset,) = job.output_assets
    assert (job.state, job.provider_status, job.metadata, job.waiting) == ("completed", "succeeded", {"order": 7}, None)
    assert job.output == [asset.url] == [f"{relay.url}/v1/assets/{asset.asset_id}"]
    assert asset.key.startswith(f"assets/default/{job.job_id}/")
    content = (await relay.http.get(asset.url)).content
    assert (len(content), hashlib.sha256(content).hexdigest()) == (asset.size, asset.sha256)
    assert (Image.open(io.BytesIO(content)).format, asset.content_type) == ("PNG", "image/png")

    await relay.assert_promises([job])
    (record,) = await relay.records("completions")
    event = orjson.loads(record.value())
    assert event["data"] == (await relay.http.get(f"/v1/jobs/{job.job_id}")).json()
    assert (event["specversion"], event["type"], event["subject"]) == ("1.0", "jobrelay.job.completed", job.job_id)
    assert record.key() == job.job_id.encode()
    assert {"tenant": b"default", "type": b"jobrelay.job.completed"}.items() <= dict(record.headers()).items()


async def test_each_state_is_recorded_once_with_the_source_that_won(relay):
    relay.sim.faults.duplicate_webhook = relay.sim.faults.reordered_webhook = 1
    job = await relay.held()
    await relay.sim.finish()
    await relay.assert_promises([job])

    expected = [("creating", "api"), ("queued", "submit"), ("running", "webhook"), ("completed", "webhook")]
    assert await relay.states(job) == expected
    assert [event["state"] for event in await relay.events("transitions")] == [state for state, _ in expected]

    async def all_counted():
        return (await relay.timeline(job)).duplicates_dropped == len(relay.sim.deliveries) - 2 >= 3

    await eventually(all_counted)


async def test_a_repeated_webhook_is_counted_without_writing_a_jobs_big_values_again(relay):
    job = await relay.run(metadata={"notes": secrets.token_urlsafe(10_000)})
    [(big_values,)] = await relay.sql("SELECT reltoastrelid::regclass::text FROM pg_class WHERE oid = 'jobs'::regclass")
    stored = await relay.sql(f"SELECT DISTINCT chunk_id FROM {big_values}")
    for _ in range(10):
        await relay.post_webhook({"id": job.provider_job_id, "status": "succeeded"})

    async def all_counted():
        return (await relay.timeline(job)).duplicates_dropped >= 10

    await eventually(all_counted)
    assert await relay.sql(f"SELECT DISTINCT chunk_id FROM {big_values}") == stored != []


async def test_all_three_create_routes(relay):
    models = [MODEL, f"{MODEL}:{VERSION}", VERSION, "deployments/acme/fast"]
    jobs = [await relay.client.submit("replicate", model, {"prompt": model}, key=model) for model in models]
    assert [(job.model, job.state) for job in await relay.assert_promises(jobs)] == [(it, "completed") for it in models]


async def test_input_and_output_keep_their_numbers_and_odd_characters(relay):
    odd = {"seed": 12345678901234567890123, "text": "nul \x00, é, 😀, \u2028"}
    job = await relay.client.submit("replicate", MODEL, {**odd, "sim": {"output": odd}}, key="k", metadata=odd)
    job = await relay.ended(job)
    assert relay.sim.bills[0][1].items() >= odd.items()
    assert (job.output, job.metadata) == (odd, odd)
    assert b"12345678901234567890123" in (await eventually(lambda: relay.records("completions")))[0].value()


async def test_ends_other_than_success(relay):
    scripts = [{"status": "failed"}, {"status": "canceled"}, {"status": "failed", "files": 2}, {"shape": "none"}]
    failed, canceled, with_files, empty = await relay.all_ended([await relay.submit(script) for script in scripts])

    assert (failed.state, failed.error.code, canceled.state, canceled.error) == (
        "failed",
        "provider_failed",
        "canceled",
        None,
    )
    assert (with_files.state, len(with_files.output_assets)) == ("failed", 2)
    assert (empty.state, empty.output, (await relay.states(empty))[-1]) == ("completed", None, ("completed", "poll"))
    await relay.assert_promises([failed, canceled, with_files, empty])


async def test_an_unknown_status_is_kept_and_polling_goes_on(idle_relay):
    relay = idle_relay
    relay.configure({"timing.poll_first_with_webhooks_seconds": 0.1})
    await relay.start()
    job = await relay.when(
        await relay.submit({"status": "hibernating"}), lambda it: it.provider_status == "hibernating"
    )
    assert job.finished_at is None

    await relay.sim.finish(job.provider_job_id, "succeeded", webhook=False)
    assert (await relay.ended(job)).state == "completed"


async def test_data_removed_before_the_copy_is_a_failure(idle_relay):
    relay = idle_relay
    await relay.start()
    job = await relay.held()
    await relay.sim.finish(webhook=False)
    relay.sim.expire(job.provider_job_id)
    await relay.http.post(f"/v1/jobs/{job.job_id}/poll")

    job = await relay.ended(job)
    assert (job.state, job.error.code, job.provider_status) == ("failed", "output_expired", "succeeded")


@pytest.mark.parametrize("public_url", ["kept", None])
async def test_with_every_webhook_dropped_polling_ends_every_job(idle_relay, public_url):
    relay = idle_relay
    relay.configure({"timing.poll_first_with_webhooks_seconds": 0.2} if public_url else {"public_url": None})
    relay.sim.faults.update({"missing_webhook": 1, "read_5xx": 0.2})
    await relay.start()

    jobs = await relay.assert_promises(await relay.submit_many(100))
    assert {job.state for job in jobs} == {"completed"}
    assert relay.sim.deliveries == []
    assert {bool(prediction.webhook) for prediction in relay.sim.predictions.values()} == {bool(public_url)}


@pytest.mark.long
async def test_last_webhook_and_last_poll_together_on_two_workers(idle_relay):
    relay = idle_relay
    relay.configure({"timing.poll_first_with_webhooks_seconds": 600, "timing.lease_seconds": 15})
    await relay.spawn(["api", "receiver"])
    await asyncio.gather(*(relay.spawn(without("api", "receiver")) for _ in range(2)))
    jobs = await relay.submit_many(1000, {"hold": True, "file_bytes": 2000})

    async def all_running():
        return await relay.sql("SELECT count(*) FROM jobs WHERE state = 'running'") == [(1000,)]

    await eventually(all_running, 90)
    await relay.sim.finish(webhook=False)
    polls_due = "UPDATE tasks SET due_at = now() WHERE kind = 'poll'; NOTIFY jobrelay, 'test poll:replicate'"
    await relay.sql(polls_due)
    await asyncio.gather(*(relay.sim.send_webhook(it) for it in relay.sim.predictions))

    await relay.assert_promises(jobs)
    assert len(await relay.events()) == len(await relay.objects()) == 1000
    ends = [
        event["source"]
        for event in await relay.events("provider-events")
        if event["observation"]["status"] == "succeeded"
    ]
    assert ends.count("webhook") == 1000 and ends.count("poll") >= 100
