"""Retrying and discarding the events that moved no job."""

import json

import pytest
from confluent_kafka import Producer

from jobrelay.adapters import payloads
from jobrelay.client import ApiError, calls
from jobrelay.schemas.views import EventsOutcome
from tests.support.metrics import scrape
from tests.support.relay import without
from tests.support.waiting import eventually


async def listed(relay, call, count):
    async def enough():
        items = [item async for item in relay.client.each(call(limit=2))]
        return [items] if len(items) == count else None

    return (await eventually(enough))[0]


async def gauge_shows(relay, name, count):
    await scrape(relay.http, until=lambda page: page.total(name) == count)


async def test_dead_letters_are_retried_or_discarded_for_good(idle_relay, monkeypatch):
    relay, send, export = idle_relay, idle_relay.client.send, idle_relay.folder / "events.jsonl"
    await relay.start(without("poller"))
    jobs = [await relay.held() for _ in range(3)]
    with monkeypatch.context() as broken:
        broken.setattr(payloads, "_ID", payloads.re.compile("nothing"))
        await relay.sim.finish()
    await relay.post_webhook(b"{hopeless \xff")
    with Producer({"bootstrap.servers": relay.settings.kafka.bootstrap_servers}) as producer:
        producer.produce(f"{relay.name}.provider-events", b"no event")
        assert producer.flush(30) == 0
    letters = await listed(relay, calls.dead_letters, 5)
    retried, replayed, given_up = (next(it.id for it in letters if it.job_id == job.job_id) for job in jobs)
    hopeless = sorted(it.id for it in letters if it.job_id is None)
    records = [(await send(calls.dead_letter(it))).record for it in hopeless]
    assert "no event" in records and "{hopeless" in "".join(records)
    await gauge_shows(relay, "dead_letters", 5)
    await relay.command("replay", "--export", export)

    outcome = await send(calls.retry_dead_letters([retried, *hopeless, 999]))
    assert (outcome.cleared, [it.id for it in outcome.kept], outcome.missing) == ([retried], hopeless, [999])
    assert await send(calls.discard_dead_letters([given_up, retried])) == EventsOutcome([given_up], [], [retried])
    assert "Name ids" in (await relay.command("dead-letters", "discard", expect=2)).stderr
    assert "2 discarded" in (await relay.command("dead-letters", "discard", *hopeless)).stderr
    await relay.command("replay")
    assert [it.id for it in await listed(relay, calls.dead_letters, 1)] == [replayed]

    done = await relay.command("replay", "--apply", "--json")
    assert {json.loads(line)["job_id"] for line in done.stdout.splitlines()} == {jobs[1].job_id}
    assert "left out: 3" in done.stderr
    assert {job.state for job in await relay.all_ended(jobs[:2])} == {"completed"}
    assert (await relay.command("replay", "--import", export, "--apply")).stdout == ""
    assert (await relay.client.get(jobs[2].job_id)).state == "running"
    await gauge_shows(relay, "dead_letters", 0)
    with pytest.raises(ApiError, match="no dead letter"):
        await send(calls.dead_letter(given_up))


async def test_unmatched_events_are_adopted_or_discarded_for_good(relay):
    send, hook = relay.client.send, {"webhook": f"{relay.url}/webhooks/replicate"}
    wanted = await relay.foreign_prediction(webhook_events_filter=["start", "completed"], **hook)
    for name in ("junk", "more-junk"):
        await relay.post_webhook({"id": name, "status": "processing"})
    events = await listed(relay, calls.unmatched_events, 4)
    junk, _ = (it.id for it in events if "junk" in it.provider_job_id)
    start, end = sorted(it.id for it in events if it.provider_job_id == wanted)

    outcome = await send(calls.retry_unmatched_events([start, 999]))
    assert (outcome.cleared, [it.id for it in outcome.kept], outcome.missing) == ([], [start], [999])
    # One event brings the others of its provider job, so that the job misses none.
    assert "1 applied" in (await relay.command("unmatched", "retry", start, "--adopt-into", "alice")).stderr
    (job,) = (await send(calls.jobs(provider_job_id=wanted))).items
    job = await relay.ended(job)
    assert (job.tenant, job.state, len(job.output_assets)) == ("alice", "completed", 1)
    assert await send(calls.discard_unmatched_events([junk, end])) == EventsOutcome([junk], [], [end])
    assert "1 discarded" in (await relay.command("unmatched", "discard", "--all")).stderr

    assert (await relay.command("replay", "--apply")).stdout == ""
    assert (await relay.command("unmatched", "list", "--json")).stdout == ""
    await gauge_shows(relay, "unmatched_events", 0)
