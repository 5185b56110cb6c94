import asyncio
import json
from datetime import UTC, datetime

import pytest
from confluent_kafka import TopicPartition
from confluent_kafka.admin import AdminClient

from jobrelay.adapters import payloads, replicate
from jobrelay.adapters.registry import open_adapters
from jobrelay.client import calls
from jobrelay.operations.replay import Replayer, Selection
from jobrelay.workers import account
from tests.support.relay import without
from tests.support.waiting import eventually


async def replay(relay, *options):
    done = await relay.command("replay", "--json", *options)
    return [json.loads(line) for line in done.stdout.splitlines()]


def jobs_in(differences, kind="advance"):
    return sorted({it["job_id"] for it in differences if it["kind"] == kind})


def ids(jobs):
    return sorted(job.job_id for job in jobs)


async def piled_up(relay, monkeypatch, count, script=None, **options):
    """Jobs whose ends came while the adapter did not know `succeeded`."""
    with monkeypatch.context() as broken:
        broken.delitem(replicate.STATES, "succeeded")
        jobs = await asyncio.gather(*(relay.held(script, **options) for _ in range(count)))
        await relay.sim.finish()
        return [await relay.when(job, lambda it: it.provider_status == "succeeded") for job in jobs]


@pytest.fixture
async def unpolled(idle_relay):
    await idle_relay.start(without("poller"))
    return idle_relay


async def test_replaying_everything_twice_beside_live_traffic_adds_nothing(idle_relay, monkeypatch):
    relay = idle_relay
    monkeypatch.setattr(account, "FAILURES_TO_OPEN", 1000)  # Lost replies would hold the traffic back for a minute.
    relay.configure({"timing.poll_first_with_webhooks_seconds": 0.3, "timing.proof_grace_seconds": 30})
    faults = ("duplicate_webhook", "missing_webhook", "reordered_webhook", "lost_create_reply")
    relay.sim.faults.update(dict.fromkeys(faults, 0.25))
    await relay.start()
    jobs = await relay.submit_many(60) + await relay.submit_many(10, {"status": "failed"})
    await relay.all_ended(jobs)

    async def twice():
        return [await replay(relay, "--apply") for _ in range(2)]

    replaying = asyncio.create_task(twice())
    while not replaying.done():
        jobs += await relay.submit_many(5)
        await asyncio.sleep(0.05)
    await replaying
    await relay.assert_promises(jobs)
    assert await replay(relay) == [] and await relay.reviews() == []


async def test_a_log_of_many_windows_and_shares_advances_each_job_once(idle_relay, monkeypatch):
    relay = idle_relay
    monkeypatch.setattr("jobrelay.operations.replay.WINDOW_BYTES", 1)
    monkeypatch.setattr("jobrelay.operations.replay.RECORDS_PER_TURN", 3)
    monkeypatch.setattr("jobrelay.ledger.events.SHARE_EVENTS", 1)
    node = await relay.start(without("processor", "poller"))
    jobs = await relay.submit_many(12)
    await asyncio.gather(*(relay.when(job, lambda it: it.provider_job_id) for job in jobs))

    async def whole_log():
        events = await relay.events("provider-events")
        ended = {it["job_id"] for it in events if it["observation"]["state"] == "completed"}
        return len(ended) == len(jobs) and [json.dumps(it).encode() for it in events]

    async def batches(records):
        for start in range(0, len(records), 7):
            yield records[start : start + 7]

    records = await eventually(whole_log)
    replayer = Replayer(node.process.ledger, relay.store(), open_adapters(relay.settings), Selection())
    found = [it async for window in replayer.replay_all(batches(records), "apply") for it in window]

    assert sorted(it.job_id for it in found if "that end stands" in it.detail) == ids(jobs)
    assert replayer.counts["chosen"] == len(records)
    assert {job.state for job in await relay.assert_promises(jobs)} == {"completed"}


async def test_jobs_that_piled_up_behind_a_broken_status_map_end_after_a_replay(unpolled, monkeypatch):
    relay = unpolled
    jobs = await piled_up(relay, monkeypatch, 20) + await piled_up(relay, monkeypatch, 1, {"logs_bytes": 400_000})
    before = await relay.sql("SELECT j::text FROM jobs j ORDER BY 1")

    assert jobs_in(await replay(relay)) == ids(jobs)
    assert await relay.sql("SELECT j::text FROM jobs j ORDER BY 1") == before
    assert jobs_in(await replay(relay, "--apply")) == ids(jobs)
    assert {job.state for job in await relay.assert_promises(jobs)} == {"completed"}
    assert await replay(relay, "--apply") == [] and relay.calls("read") == []


async def test_events_are_chosen_by_time_offset_provider_tenant_and_job(unpolled, monkeypatch):
    relay = unpolled
    early = await piled_up(relay, monkeypatch, 3)
    between = datetime.now(UTC).isoformat()
    hers = await piled_up(relay, monkeypatch, 2, client=relay.client_with(await relay.new_key("alice")))
    record = next(it for it in await relay.records("provider-events") if b'"succeeded"' in it.value())
    place = ("--partition", record.partition(), "--from-offset", record.offset(), "--to-offset", record.offset())

    for options, expected in [
        (("--since", between), ids(hers)),
        (("--until", between, "--since", "1h", "--provider", "replicate"), ids(early)),
        (("--tenant", "alice"), ids(hers)),
        (("--job", early[1].job_id), [early[1].job_id]),
        (place, [json.loads(record.value())["job_id"]]),
    ]:
        assert jobs_in(await replay(relay, *options)) == expected
    assert "takes a time" in (await relay.command("replay", "--since", "yesterday", expect=1)).stderr


async def test_a_wrong_end_stands_and_a_review_makes_a_corrected_job_unpaid(unpolled, monkeypatch):
    relay = unpolled
    with monkeypatch.context() as broken:
        broken.setitem(replicate.STATES, "succeeded", "failed")
        wrong = await relay.run(source={"id": "doc", "version": 1}, metadata={"order": 7})
    for _ in range(2):
        await replay(relay, "--apply")
    (review,) = await relay.reviews()
    assert (review.reason, await relay.client.get(wrong.job_id)) == ("replay_differs", wrong)

    resolutions = [(await relay.resolve(review, "bind")).resolution for _ in range(2)]
    corrected = await relay.client.wait(resolutions[0].corrected_job_id, 30)
    assert (corrected.state, corrected.retry_of, corrected.metadata) == ("completed", wrong.job_id, {"order": 7})
    assert resolutions[0] == resolutions[1] and await relay.client.send(calls.current("doc")) == corrected
    await relay.assert_promises([wrong, corrected])
    assert await replay(relay, "--apply") == [] and len(relay.sim.bills) == 1


async def test_an_export_holds_whole_events_and_imports_again(unpolled, monkeypatch):
    relay, path = unpolled, unpolled.folder / "events.jsonl"
    jobs = await piled_up(relay, monkeypatch, 3) + await piled_up(
        relay, monkeypatch, 1, {"shape": "data_uri", "file_bytes": 500_000}
    )
    erased = await relay.run()
    await relay.client.send(calls.erase_job(erased.job_id))
    await relay.command("replay", "--export", path)
    await relay.store().delete(await relay.objects("inbox/"))

    assert {json.loads(line)["job_id"] for line in path.read_text().splitlines()} == set(ids(jobs))
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n") + b"{oops")
    differences = await replay(relay, "--import", path, "--apply")
    assert (jobs_in(differences), jobs_in(differences, "unreadable")) == (ids(jobs), [None])
    assert [len(job.output_assets) for job in await relay.all_ended(jobs)] == [1] * 4


async def test_past_completions_go_to_a_new_topic_once(relay):
    target = ("replay", "--to-topic", f"{relay.name}.newcomer")
    relay.configure({"kafka.partitions": 24})  # So many are listed before the broker leads them all.
    erased, *_ = await relay.all_ended(await relay.submit_many(10))
    await relay.client.send(calls.erase_job(erased.job_id))
    await relay.completions(10)
    assert "9 completions sent" in (await relay.command(*target)).stderr

    await relay.all_ended(await relay.submit_many(5))
    originals = [event for event in await relay.completions(15) if event["subject"] != erased.job_id]
    assert "5 completions sent" in (await relay.command(*target)).stderr
    assert sorted(await relay.events("newcomer"), key=str) == sorted(originals, key=str)
    assert "own topics" in (await relay.command("replay", "--to-topic", f"{relay.name}.completions", expect=1)).stderr
    assert "no topic name" in (await relay.command("replay", "--to-topic", "a new one", expect=1)).stderr


async def test_dead_letters_are_listed_shown_and_retried(unpolled, monkeypatch):
    relay = unpolled
    job = await relay.held()
    with monkeypatch.context() as broken:
        broken.setattr(payloads, "_ID", payloads.re.compile("nothing"))
        await relay.sim.finish()
    await relay.post_webhook(b"{hopeless")

    async def letters():
        found = (await relay.command("dead-letters", "list", "--json")).stdout.splitlines()
        return len(found) == 2 and {letter["job_id"]: letter["id"] for letter in map(json.loads, found)}

    kept = await eventually(letters)
    assert "{hopeless" in (await relay.command("dead-letters", "show", kept[None])).stdout
    assert "1 applied, 1 still dead" in (await relay.command("dead-letters", "retry", expect=1)).stderr
    assert await relay.sql("SELECT count(*) FROM actions WHERE action = 'dead_letter.retry'") == [(1,)]
    assert (await relay.assert_promises([job]))[0].state == "completed"
    assert "no dead letter" in (await relay.command("dead-letters", "retry", kept[job.job_id], expect=1)).stderr


async def test_a_gap_in_the_log_raises_an_alarm_and_polls_the_open_jobs(idle_relay, caplog):
    relay = idle_relay
    relay.configure({"timing.poll_first_with_webhooks_seconds": 600})
    await relay.start(without("processor"))
    jobs = await relay.submit_many(10)
    await eventually(lambda: [it[2] for it in relay.sim.deliveries].count(200) == 20)
    for job in jobs:
        await relay.when(job, lambda it: it.provider_job_id)  # Only a job that is bound can be polled.
    admin = AdminClient({"bootstrap.servers": relay.settings.kafka.bootstrap_servers})
    expiry = admin.delete_records([TopicPartition(f"{relay.name}.provider-events", it, -1) for it in range(2)])
    await asyncio.gather(*map(asyncio.wrap_future, expiry.values()))

    await relay.start(["processor"])
    jobs = await relay.all_ended(jobs)
    await relay.completions(len(jobs))
    assert {job.state for job in jobs} == {"completed"}
    assert list(await relay.breaches(jobs, settle_seconds=0)) == ["P2"]
    assert "Gap in the log" in caplog.text
    assert await relay.sql("SELECT sum(last_offset - first_offset + 1) FROM log_gaps") == [(20,)]
