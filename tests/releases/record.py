"""Records what this release stores, for later ones to open: `python -m tests.releases.record`."""

import shutil
import subprocess
import tempfile
from importlib.metadata import version
from pathlib import Path

import orjson
import uvloop

from jobrelay.client import calls
from jobrelay.kafka.topics import COMPLETIONS, EVENTS, MARKERS, TRANSITIONS
from jobrelay.local.servers import LocalServers
from jobrelay.sim.fal import FalSim
from tests.support.relay import MODEL, Cluster, Relay, without
from tests.support.waiting import eventually

FIXTURES = Path(__file__).parents[1] / "fixtures"
STREAMS = (EVENTS, TRANSITIONS, COMPLETIONS, MARKERS)
SMALL = {"file_bytes": 256, "logs_bytes": 10}
ROUTE = """
[[routes.paint.targets]]
provider = "fal"
model = "fal-ai/flux/schnell"
output = "$.images[*].url"
[routes.paint.shadow]
provider = "replicate"
model = "acme/painter"
share = 1
jobs_per_day_max = 10
"""


async def set_up(relay):
    await relay.add_account("fal", FalSim())
    relay.use_file(ROUTE)
    relay.configure({"server.url": "https://jobs.example.com", "kafka.partitions": 1})


async def make_one_of_everything(relay):
    client = relay.client
    (relay.folder / "input.txt").write_text("an input")
    upload = await client.upload(relay.folder / "input.txt", key="input")
    with_file = {"image": {"$asset": upload.asset_id}, "seed": 2**70, "sim": SMALL}
    first = await client.submit("replicate", MODEL, with_file, source={"id": "doc", "version": 1}, metadata={"é": 1})
    chained = {"image": {"$after": "$.output[0]"}, "sim": SMALL}
    await relay.ended(await client.submit("replicate", MODEL, chained, key="chained", after=first.job_id))
    await relay.run(SMALL, source={"id": "doc", "version": 2})
    await relay.ended(await client.send(calls.steer((await relay.run({"status": "failed"})).job_id, "retry")))
    await relay.ended(await client.cancel((await relay.held()).job_id))
    await client.send(calls.erase_job((await relay.run(SMALL)).job_id))
    await relay.ended(await client.submit_to_route("paint", {"sim": SMALL}, key="routed", shadow_safe=True))
    await relay.all_ended([job async for job in client.each(calls.jobs(shadows=True))])
    await relay.held()
    relay.sim.faults.fail_next = {"create": [503]}
    await relay.submit(SMALL)
    await relay.review("no_proof")
    await relay.post_webhook({"id": "unmatched", "status": "starting"})
    await relay.post_webhook({"no": "prediction"})
    await eventually(lambda: relay.sql("SELECT 1 FROM dead_letters, unmatched_events"))

    # Last, a job that is unsent and whose event is still in the outbox.
    await relay.stop_all()
    await relay.start(without("submitter", "publisher", "poller"))
    await relay.submit(SMALL, key="unsent")


async def answers(relay):
    """What the API says of everything, by path."""
    paths = ["/v1/jobs", "/v1/jobs?shadows=true", "/v1/reviews", "/v1/unmatched-events", "/v1/callback-secret"]
    said = {path: (await relay.http.get(path)).json() for path in paths}
    for job in said["/v1/jobs"]["items"]:
        path = f"/v1/jobs/{job['job_id']}/events"
        said[path] = (await relay.http.get(path)).json()
    return said


async def record(cluster, scratch, folder):
    async with Relay(cluster, scratch) as relay:
        await set_up(relay)
        await relay.start()
        await make_one_of_everything(relay)
        said = {"api_key": relay.api_key, "answers": await answers(relay)}
        await relay.stop_all()
        folder.mkdir()
        (folder / "api.json").write_bytes(orjson.dumps(said, option=orjson.OPT_INDENT_2))
        dump = [cluster.postgres.program("pg_dump"), "--inserts", "--no-owner", "--no-privileges", relay.database_url]
        lines = subprocess.run(dump, check=True, capture_output=True, text=True).stdout.splitlines(keepends=True)
        (folder / "ledger.sql").write_text(
            "".join(it for it in lines if it.strip() and not it.startswith(("--", "\\")))
        )
        for stream in STREAMS:
            records = [
                {
                    "key": it.key().decode(),
                    "headers": {k: v.decode() for k, v in it.headers() or ()},
                    "value": it.value().decode(),
                }
                for it in await relay.records(stream)
            ]
            (folder / f"{stream}.jsonl").write_bytes(b"".join(orjson.dumps(it) + b"\n" for it in records))
        shutil.copytree(scratch / "store" / "assets", folder / "store" / "assets")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name, LocalServers(Path(name, "servers")) as servers:
        uvloop.run(record(Cluster(servers), Path(name), FIXTURES / f"release-{version('jobrelay')}"))
