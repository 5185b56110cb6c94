import asyncio
import shutil

import msgspec
import orjson
import psycopg
import pytest
from confluent_kafka import Producer

from jobrelay.client import calls
from jobrelay.kafka.topics import topic
from jobrelay.ledger import fit
from jobrelay.net.sealing import WebhookSealer, unseal
from jobrelay.operations.setup import open_database, prepare_servers
from jobrelay.schemas.events import Completion, Transition
from jobrelay.schemas.groups import GroupEnd, GroupTransition
from jobrelay.schemas.revocations import Revocation
from tests.releases.record import FIXTURES, answers, outcome_of, set_up
from tests.support.waiting import eventually

SHAPES = {
    "transitions": Transition,
    "completions": Completion,
    "groups": GroupEnd,
    "group-transitions": GroupTransition,
    "revocations": Revocation,
}


def streams_of(release):
    return {path.stem for path in release.glob("*.jsonl")}


def records_of(release, stream):
    return [orjson.loads(line) for line in (release / f"{stream}.jsonl").read_bytes().splitlines()]


def assert_kept(then, now, place=""):
    """A later release may add fields, and must change none."""
    if isinstance(then, dict):
        for name, value in then.items():
            assert_kept(value, now[name], f"{place}.{name}")
    elif isinstance(then, list):
        for index, pair in enumerate(zip(then, now, strict=True)):
            assert_kept(*pair, f"{place}[{index}]")
    else:
        assert then == now, place


def restore(relay, release):
    with psycopg.connect(relay.database_url) as connection:
        connection.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
        connection.execute((release / "ledger.sql").read_bytes())
    shutil.copytree(release / "store", relay.folder / "store", dirs_exist_ok=True)
    kafka = relay.settings.kafka
    with Producer({"bootstrap.servers": kafka.bootstrap_servers, "partitioner": "murmur2"}) as producer:
        for stream in streams_of(release):
            for record in records_of(release, stream):
                producer.produce(topic(kafka, stream), record["value"], record["key"], headers=record["headers"])
        assert producer.flush(30) == 0


def assert_events_open(release, settings):
    for stream in streams_of(release) & SHAPES.keys():
        for record in records_of(release, stream):
            event = msgspec.json.decode(record["value"], type=SHAPES[stream])
            assert_kept(orjson.loads(record["value"]), orjson.loads(msgspec.json.encode(event)), stream)
            if sealed := getattr(event, "sealed_callback_url", None):
                owner = event.job_id if stream == "transitions" else event.key
                assert unseal(settings, owner, sealed).endswith("?token=made-up")
    for record in records_of(release, "provider-events"):
        if forward := orjson.loads(record["value"]).get("forward"):
            assert "webhook-signature" in WebhookSealer(settings).unseal(forward["sealed"]).headers


@pytest.mark.parametrize("release", sorted(FIXTURES.glob("release-*")), ids=lambda path: path.name)
async def test_what_a_release_stored_opens_whole_and_its_jobs_go_on(idle_relay, release):
    relay, recorded = idle_relay, orjson.loads((release / "api.json").read_bytes())
    await set_up(relay)
    await asyncio.to_thread(restore, relay, release)
    await prepare_servers(relay.settings)
    async with open_database(relay.settings) as database:
        # An upgrade keeps its server. Without this, the loaded dump would count as a restore, and be recovered.
        await fit.mark_checked(database, (await fit.standing(database)).server)
    relay.client, relay.http = relay.client_with(recorded["api_key"]), relay.http_with(recorded["api_key"])
    await relay.start(["api"])

    assert_kept(recorded["answers"], await answers(relay, recorded["answers"]))
    for request, outcome in recorded.get("requests", ()):
        assert await outcome_of(relay, request) == outcome, request
    assert_events_open(release, relay.settings)
    replay, audit = await asyncio.gather(relay.command("replay", "--json"), relay.command("audit", "--deep", "--json"))
    assert sorted(orjson.loads(line)["kind"] for line in replay.stdout.splitlines()) == ["unmatched", "unreadable"]
    assert orjson.loads(audit.stdout)["summary"]["files_rehashed"] == len(await relay.objects()) > 5

    # This comes before the workers start, since a lookup could settle the review first.
    await relay.resolve(await relay.review("no_proof"), "resend")
    await relay.restart()
    waiting = [it["job_id"] for it in recorded["answers"]["/v1/jobs"]["items"] if it["state"] == "creating"]
    assert [(await relay.client.wait(job_id, 60)).state for job_id in waiting] == ["completed"] * 2

    async def announced_by_now():
        subjects = [event["subject"] for event in await relay.events()]
        return set(waiting) < set(subjects) and subjects

    announced = await eventually(announced_by_now)
    assert len(announced) == len(set(announced)) and len(relay.sim.bills) == 2
    assert (await relay.client.send(calls.current("doc"))).source.version == 2
