import asyncio

import orjson
from confluent_kafka import Producer, TopicPartition
from confluent_kafka.admin import AdminClient

from jobrelay.client import calls
from tests.support.relay import without
from tests.support.waiting import eventually


async def audit(relay, *options, expect=0):
    *breaches, last = map(
        orjson.loads, (await relay.command("audit", "--json", *options, expect=expect)).stdout.splitlines()
    )
    return sorted((breach["promise"], breach["job_id"] or "") for breach in breaches), last["summary"]


async def test_a_sound_installation_passes_while_jobs_run_and_are_erased(relay):
    upload = relay.folder / "input.txt"
    upload.write_text("an input")
    await relay.client.upload(upload)
    await relay.held()
    await relay.all_ended(await relay.submit_many(4))  # The audit may be over before any of the traffic has ended.
    finished = asyncio.Event()

    async def traffic():
        while not finished.is_set():
            first, *_ = await relay.all_ended(await relay.submit_many(4, {"files": 2, "shape": "list"}))
            await relay.client.send(calls.erase_job(first.job_id))

    running = asyncio.create_task(traffic())
    try:
        breaches, summary = await audit(relay, "--deep")
    finally:
        finished.set()
        await running
    assert breaches == []
    assert summary["open_jobs"] >= 1 and summary["jobs"] > 4 and summary["files_rehashed"] > 1


async def test_each_broken_promise_is_listed_by_job(relay):
    jobs = await relay.assert_promises(await relay.submit_many(7))
    missing, changed, with_orphan, repeated, unannounced, paid_twice, _ = jobs
    forgotten = await relay.held()

    # The audit excuses a job while its events are in the outbox, where the last batch stays for a moment.
    await relay.published()
    await relay.stop_all()
    store = relay.folder / "store"
    (store / missing.output_assets[0].key).unlink()
    (store / changed.output_assets[0].key).write_bytes(b"other bytes")
    (store / with_orphan.output_assets[0].key).with_name("orphan").write_bytes(b"")
    producer = Producer({"bootstrap.servers": relay.settings.kafka.bootstrap_servers})
    [event] = [it for it in await relay.records("completions") if it.key().decode() == repeated.job_id]
    producer.produce(event.topic(), event.value(), event.key(), headers=event.headers())
    producer.produce(event.topic(), event.value(), b"job_of_nobody", headers=event.headers())
    assert producer.flush(30) == 0
    producer.close()
    await relay.sql("UPDATE jobs SET state = 'canceled' WHERE job_id = %s", unannounced.job_id)
    await relay.sql(
        "INSERT INTO operations VALUES (%s, 'create', 2, 'replicate', 'accepted', 'other', now(), NULL, '[]', false)",
        paid_twice.job_id,
    )
    await relay.sql("DELETE FROM tasks WHERE job_id = %s", forgotten.job_id)
    await relay.sql("INSERT INTO log_gaps VALUES (0, 5, 9)")

    shallow = [
        ("P1", paid_twice.job_id),
        ("P2", ""),
        ("P3", unannounced.job_id),
        ("P4", forgotten.job_id),
        ("P5", missing.job_id),
        ("P5", with_orphan.job_id),
        ("P6", repeated.job_id),
        ("P6", unannounced.job_id),
        ("P6", "job_of_nobody"),
    ]
    assert (await audit(relay, expect=1))[0] == sorted(shallow)
    assert (await audit(relay, "--deep", expect=1))[0] == sorted([*shallow, ("P5", changed.job_id)])
    recent, summary = await audit(relay, "--since", forgotten.created_at.isoformat(), expect=1)
    assert summary["jobs"] == 1 and ("P4", forgotten.job_id) in recent and ("P5", missing.job_id) not in recent


async def test_an_event_is_missing_only_if_it_neither_waits_nor_expired(idle_relay):
    relay = idle_relay
    await relay.start(without("publisher"))
    await relay.run()
    breaches, summary = await audit(relay)
    assert (breaches, summary["jobs_with_unpublished_events"], summary["topics_whole_since"]) == ([], 1, None)

    await relay.sql("DELETE FROM outbox")
    [(job_id,)] = await relay.sql("SELECT job_id FROM jobs")
    assert (await audit(relay, expect=1))[0] == [("P3", job_id), ("P6", job_id)]

    await relay.start(["publisher"])
    await relay.run()
    [event] = await eventually(lambda: relay.records("completions"))
    admin = AdminClient({"bootstrap.servers": relay.settings.kafka.bootstrap_servers})
    for deletion in admin.delete_records(
        [TopicPartition(event.topic(), event.partition(), event.offset() + 1)]
    ).values():
        await asyncio.to_thread(deletion.result)
    breaches, summary = await audit(relay)
    assert breaches == [] and summary["topics_whole_since"] is not None
