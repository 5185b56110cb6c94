import asyncio
import shutil

import msgspec
import orjson
import psycopg
import pytest
from confluent_kafka import Producer

from jobrelay.client import calls
from jobrelay.kafka.topics import topic
from jobrelay.operations.setup import prepare_servers
from jobrelay.schemas.events import Completion, Transition
from tests.releases.record import FIXTURES, STREAMS, answers, set_up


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
        for stream in STREAMS:
            for record in records_of(release, stream):
                producer.produce(topic(kafka, stream), record["value"], record["key"], headers=record["headers"])
        assert producer.flush(30) == 0


@pytest.mark.parametrize("release", sorted(FIXTURES.glob("release-*")), ids=lambda path: path.name)
async def test_what_a_release_stored_opens_whole_and_its_jobs_go_on(idle_relay, release):
    relay, recorded = idle_relay, orjson.loads((release / "api.json").read_bytes())
    await set_up(relay)
    await asyncio.to_thread(restore, relay, release)
    await prepare_servers(relay.settings)
    relay.client, relay.http = relay.client_with(recorded["api_key"]), relay.http_with(recorded["api_key"])
    await relay.start(["api"])

    assert_kept(recorded["answers"], await answers(relay))
    for stream, shape in (("transitions", Transition), ("completions", Completion)):
        for record in records_of(release, stream):
            event = msgspec.json.decode(record["value"], type=shape)
            assert_kept(orjson.loads(record["value"]), orjson.loads(msgspec.json.encode(event)), stream)
    replay, audit = await asyncio.gather(relay.command("replay", "--json"), relay.command("audit", "--deep", "--json"))
    assert sorted(orjson.loads(line)["kind"] for line in replay.stdout.splitlines()) == ["unmatched", "unreadable"]
    assert orjson.loads(audit.stdout)["summary"]["files_rehashed"] == len(await relay.objects()) > 5

    await relay.restart()
    await relay.resolve(await relay.review("no_proof"), "resend")
    waiting = [it["job_id"] for it in recorded["answers"]["/v1/jobs"]["items"] if it["state"] == "creating"]
    assert [(await relay.client.wait(job_id, 60)).state for job_id in waiting] == ["completed"] * 2
    announced = [event["subject"] for event in await relay.completions(len(records_of(release, "completions")) + 2)]
    assert len(announced) == len(set(announced)) and set(waiting) < set(announced) and len(relay.sim.bills) == 2
    assert (await relay.client.send(calls.current("doc"))).source.version == 2
