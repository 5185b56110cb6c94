import asyncio
import time

import orjson
from confluent_kafka import Producer

from jobrelay.client import calls
from tests.support.waiting import eventually


def prediction(prediction_id="abc", status="processing", **fields):
    return orjson.dumps({"id": prediction_id, "status": status, **fields})


async def test_refusals_name_their_cause_and_publish_nothing(idle_relay):
    relay = idle_relay
    relay.configure({"limits.body_bytes_max": 10_000})
    await relay.start(["receiver"])
    body, sign = prediction(), relay.sim.webhook_headers
    cases = [
        (relay.post_webhook(body, headers={}), 401, "signature_missing"),
        (relay.post_webhook(body + b" ", headers=sign(body)), 401, "signature_mismatch"),
        (relay.post_webhook(body, headers=sign(body, timestamp=int(time.time()) - 600)), 401, "timestamp_out_of_range"),
        (relay.post_webhook(prediction(logs="x" * 10_000)), 413, "body_too_large"),
        (relay.post_webhook(body, "/webhooks/replicate/guess"), 401, "token_invalid"),
        (relay.post_webhook(body, "/webhooks/other"), 404, "provider_unknown"),
        (relay.http.get("/webhooks/replicate"), 405, "method_not_allowed"),
    ]
    for request, status, code in cases:
        answer = await request
        assert (answer.status_code, answer.json()["code"]) == (status, code)
    assert await relay.events("provider-events") == []

    for path in ("/webhooks/replicate", "/webhooks/replicate/"):
        assert (await relay.post_webhook(body, path)).status_code == 200
    records = await relay.records("provider-events")
    assert [(it.key(), orjson.loads(it.value())["payload"]) for it in records] == [
        (b"replicate:abc", orjson.loads(body))
    ] * 2


async def test_bad_events_become_dead_letters_and_block_no_other(relay):
    job = await relay.held()
    answer = await relay.post_webhook(b'{"id": "cut short')
    assert (answer.status_code, answer.json()["code"]) == (400, "body_malformed")
    for body in (prediction("a\x00b"), prediction("a" * 100_000), b'{"test": 2432232314}'):
        assert (await relay.post_webhook(body)).status_code == 202

    # Records that no receiver would write, on every partition.
    event = {"schema_version": 1, "provider": "replicate", "source": "webhook", "received_at": "2030-01-01T00:00:00Z"}
    ids = ["nul\x00", "".join(f"{number * 7919 % 10007:x}" for number in range(5000))]
    records = [orjson.dumps(event | {"observation": {"provider_job_id": it, "status": "x"}}) for it in ids]
    producer = Producer({"bootstrap.servers": relay.settings.kafka.bootstrap_servers})
    for record in (*records, b"\xff not json", None):
        for partition in range(2):
            producer.produce(f"{relay.name}.provider-events", record, partition=partition)
    await asyncio.to_thread(producer.flush, 10)

    await relay.sim.send_webhook(job.provider_job_id, "odd\x00status", error="nul \x00")
    await relay.sim.finish()
    assert (await relay.assert_promises([job]))[0].state == "completed"

    async def all_kept():
        return await relay.sql("SELECT count(*) FROM dead_letters") == [(8,)]

    await eventually(all_kept)


async def test_an_eight_megabyte_webhook_completes_its_job(relay_on_each_store):
    relay = relay_on_each_store
    job = await relay.run({"logs_bytes": 8_000_000})
    assert (await relay.states(job))[-1] == ("completed", "webhook")
    assert {delivery[2] for delivery in relay.sim.deliveries} == {200}
    assert await relay.objects("inbox/")
    await relay.assert_promises([job])


async def test_only_the_last_webhook_arrives(relay):
    relay.sim.faults.missing_webhook = 1
    job = await relay.when(await relay.submit({"hold": True}), lambda it: it.state == "queued")
    await relay.sim.finish(webhook=False)
    await relay.sim.send_webhook(job.provider_job_id)
    assert [state for state, _ in await relay.states(await relay.ended(job))] == ["creating", "queued", "completed"]


async def test_a_thin_webhook_is_read_at_once_and_hides_nothing(idle_relay):
    relay = idle_relay
    relay.configure({"timing.poll_first_with_webhooks_seconds": 600})
    await relay.start()
    job = await relay.held()
    await relay.sim.finish(webhook=False)
    await relay.sim.send_webhook(job.provider_job_id, output=None)
    job = await relay.ended(job)
    assert (len(job.output_assets), (await relay.states(job))[-1]) == (1, ("completed", "poll"))


async def test_a_signed_body_cannot_be_replayed_at_another_jobs_url(relay):
    one, other = await relay.held(), await relay.held()
    others_url = relay.sim.predictions[other.provider_job_id].webhook
    assert await relay.sim.send_webhook(one.provider_job_id, "failed", url=others_url) == 401
    await relay.sim.finish()
    assert {job.state for job in await relay.assert_promises([one, other])} == {"completed"}


async def test_our_tokens_and_the_providers_links_stay_out_of_topics(relay):
    job = await relay.run()
    await relay.assert_promises([job])
    secret = relay.sim.predictions[job.provider_job_id].webhook.rpartition(".")[2].encode()
    for stream in ("provider-events", "transitions", "completions"):
        values = b"".join(record.value() for record in await relay.records(stream))
        assert job.job_id.encode() in values and secret not in values
        assert (f"{relay.sim.url}/files".encode() in values) == (stream == "provider-events")


async def test_the_signing_secret_is_fetched_when_it_is_not_set(idle_relay):
    relay = idle_relay
    relay.configure({"providers.replicate.webhook_secret": None})
    await relay.start()
    assert (await relay.states(await relay.run()))[-1] == ("completed", "webhook")


async def test_a_foreign_webhook_is_adopted_once(idle_relay):
    relay = idle_relay
    relay.configure({"providers.replicate.adopt_into": "legacy"})
    relay.sim.faults.duplicate_webhook = 1
    await relay.start()
    ids = [await relay.foreign_prediction(webhook=f"{relay.url}/webhooks/replicate") for _ in range(20)]

    await relay.completions(20)
    jobs = await relay.assert_promises([job async for job in relay.client.each(calls.jobs())])
    assert sorted(job.provider_job_id for job in jobs) == sorted(ids)
    assert {(job.tenant, job.state, job.model) for job in jobs} == {("legacy", "completed", "acme/painter")}
    assert await relay.sql("SELECT count(*) FROM unmatched_events") == [(0,)]


async def test_an_event_that_may_be_ours_is_parked_not_adopted(idle_relay):
    relay = idle_relay
    relay.configure({"providers.replicate.adopt_into": "legacy"})
    relay.sim.faults.update({"echo_webhook": False, "missing_webhook": 1, "lost_create_reply": 1})
    await relay.start()
    job = await relay.submit()
    review = await relay.review("no_proof")
    (ours,) = relay.sim.predictions
    await relay.sim.send_webhook(ours, url=f"{relay.url}/webhooks/replicate")
    await eventually(lambda: relay.sql("SELECT FROM unmatched_events WHERE parked_at < now() - interval '2.5 seconds'"))

    await relay.resolve(review, "bind", ours)
    await relay.assert_promises([job])
    assert await relay.sql("SELECT count(*) FROM jobs") == [(1,)]


async def test_without_adoption_events_are_kept_shown_and_adoptable(relay):
    hook = f"{relay.url}/webhooks/replicate"
    first, second = [
        await relay.foreign_prediction(webhook=hook, webhook_events_filter=["completed"]) for _ in range(2)
    ]

    async def unmatched():
        return {event.provider_job_id async for event in relay.client.each(calls.unmatched_events())}

    async def both_shown():
        return await unmatched() == {first, second}

    await eventually(both_shown)
    adopt = {"provider": "replicate", "provider_job_id": first}
    assert (await relay.http_with(await relay.new_key("alice")).post("/v1/jobs", json=adopt)).status_code == 403
    answers = [await relay.http.post("/v1/jobs", json=adopt, headers={"Prefer": "wait"}) for _ in range(2)]
    assert [(it.status_code, it.json()["state"]) for it in answers] == [(201, "completed"), (200, "completed")]
    missing = await relay.http.post("/v1/jobs", json=adopt | {"provider_job_id": "nope"})
    assert (missing.json()["code"], await unmatched()) == ("provider_job_not_found", {second})

    await relay.restart({"providers.replicate.adopt_into": "legacy"})
    assert {it["data"]["provider_job_id"] for it in await relay.completions(2)} == {first, second}
