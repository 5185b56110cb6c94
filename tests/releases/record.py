"""Records what this release stores, for later ones to open: `python -m tests.releases.record`.

It replaces the fixture of the version in pyproject.toml, so run it only until that version is released.
"""

import shutil
import subprocess
import tempfile
import time
import tomllib
from pathlib import Path
from unittest.mock import patch

import orjson
import uvloop
from aiohttp import web

from jobrelay.client import calls
from jobrelay.kafka.topics import own_topics, topic
from jobrelay.ledger import keys
from jobrelay.ledger.reduction import reduce_jobs
from jobrelay.local.servers import LocalServers
from jobrelay.operations.setup import open_database
from jobrelay.sim.fal import FalSim
from tests.support.endpoint import Endpoint
from tests.support.relay import MODEL, Cluster, Relay
from tests.support.waiting import eventually

FIXTURES = Path(__file__).parents[1] / "fixtures"
SMALL = {"file_bytes": 256, "logs_bytes": 10}
# Deadlines, links and tokens last this long, so that the fixture reads the same in any year.
DECADES_SECONDS = 10**9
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
PRICES = f"""
[providers.replicate.prices]
"{MODEL}" = {{ per_job = 0.25, per_file = 0.01 }}
"""
PATHS = (
    "/v1/jobs",
    "/v1/jobs?shadows=true",
    "/v1/jobs?user=ann",
    "/v1/reviews",
    "/v1/unmatched-events",
    "/v1/dead-letters",
    "/v1/callback-secret",
    "/v1/groups/album",
    "/v1/users/ann/budget",
    "/v1/usage?by=user&by=model&since=2020-01-01",
    "/v1/actions",
)


async def set_up(relay):
    await relay.add_account("fal", FalSim())
    relay.use_file(ROUTE + PRICES)
    relay.configure({"server.url": "https://jobs.example.com", "kafka.partitions": 1})


async def answers(relay, paths):
    return {path: (await relay.http.get(path)).raise_for_status().json() for path in paths}


async def outcome_of(relay, request):
    """The status of a request's answer, and the code of a refusal."""
    answer = await relay.http_with().request(**request)
    return [answer.status_code, answer.json()["code"] if answer.is_error else None]


async def make_jobs(relay):
    client = relay.client
    (relay.folder / "input.txt").write_text("an input")
    upload = await client.upload(relay.folder / "input.txt", key="input")
    with_file = {"image": {"$asset": upload.asset_id}, "seed": 2**70, "sim": SMALL}
    first = await client.submit("replicate", MODEL, with_file, source={"id": "doc", "version": 1}, metadata={"é": 1})
    chained = {"image": {"$after": "$.output[0]"}, "sim": SMALL}
    await relay.ended(await client.submit("replicate", MODEL, chained, key="chained", after=first.job_id))
    await relay.run(SMALL, source={"id": "doc", "version": 2})
    await relay.run(SMALL | {"files": 2, "gone": [1]})
    await relay.ended(await client.retry((await relay.run({"status": "failed"})).job_id))
    await relay.ended(await client.cancel((await relay.held()).job_id))
    await client.erase_job((await relay.run(SMALL)).job_id)
    await relay.ended(await client.submit_to_route("paint", {"sim": SMALL}, key="routed", shadow_safe=True))
    await relay.all_ended([job async for job in client.each(calls.jobs(shadows=True))])


async def make_group(relay, endpoint):
    """A user spends a budget on a group of two jobs, and on one after it. Reduce one of the two, return the other."""
    client, options = relay.client, {"user": "ann", "group": "album"}
    await client.set_budget("ann", "0.9", "total")
    kept = await relay.run(SMALL, priority=1, callback_url=f"{endpoint.url}/job?token=made-up", **options)
    reduced = await relay.run({"shape": "text"}, key="reduced", **options)
    await client.close_group("album", f"{endpoint.url}/group?token=made-up")
    await eventually(lambda: {"/job", "/group"} <= {path for path, *_ in endpoint.requests})
    await relay.run(SMALL, after={"group": "album"})
    await client.erase_job(reduced.job_id)

    async def is_reduced():
        await relay.sql("DELETE FROM tasks WHERE job_id = %s", reduced.job_id)  # Its sweeps would take a day.
        async with open_database(relay.settings) as database:
            await reduce_jobs(database, [reduced.job_id])
        return await relay.sql("SELECT 1 FROM reduced_jobs")

    await eventually(is_reduced)
    return kept


async def make_trouble(relay):
    await relay.held()
    relay.sim.faults.fail_next = {"create": [503]}
    await relay.submit(SMALL)
    await relay.review("no_proof")
    await relay.post_webhook({"no": "use"})
    [(letter_id,)] = await eventually(lambda: relay.sql("SELECT id FROM dead_letters"))
    await relay.client.send(calls.discard_dead_letters([letter_id]))
    await relay.post_webhook({"id": "unmatched", "status": "starting"})
    await relay.post_webhook({"no": "prediction"})
    await eventually(lambda: relay.sql("SELECT 1 FROM dead_letters, unmatched_events, forwards"))
    await relay.client.send(calls.steer_provider("fal", "pause"))


async def make_requests(relay, job):
    """Issue and revoke keys, links and tokens. Return requests that must keep their answers, with those answers."""
    client, asset = relay.client, job.output_assets[0]
    await client.send(calls.rotate_callback_secret((await client.send(calls.callback_secret())).generation))
    async with open_database(relay.settings) as database:
        key_id, revoked_key = await keys.create_key(database, "default", "tenant", "former backend")
        await keys.revoke_key(database, key_id)
    with patch("jobrelay.service.assets.time") as of_links, patch("jobrelay.service.tokens.time") as of_tokens:
        of_links.time.return_value = of_tokens.time.return_value = time.time() + DECADES_SECONDS
        revoked_link = await client.link(asset)
        await client.revoke_links(asset)
        link = await client.link(asset)
        reader, uploader = await client.create_token(user="ann"), await client.create_token(upload={"bytes_max": 100})
    (await relay.http_with(uploader.token).post("/v1/files", content="a first upload")).raise_for_status()

    def request(method, url, bearer=None, key=None, **options):
        headers = {"Authorization": bearer and f"Bearer {bearer}", "Idempotency-Key": key}
        path = url.removeprefix(relay.settings.api_url)
        return {"method": method, "url": path, "headers": {k: v for k, v in headers.items() if v}, **options}

    def create(key, **fields):
        body = {"provider": "replicate", "model": MODEL, "input": {}, **fields}
        return request("POST", "/v1/jobs", relay.api_key, key, json=body)

    return [
        (request("GET", link.url), [200, None]),
        (request("GET", revoked_link.url), [404, "link_invalid"]),
        (request("GET", f"/v1/jobs/{job.job_id}", reader.token), [200, None]),
        (request("POST", "/v1/files", uploader.token, content="a second upload"), [409, "token_spent"]),
        (request("GET", "/v1/jobs", revoked_key), [401, "key_invalid"]),
        (create("reduced"), [410, "job_erased"]),
        (create("late", group="album"), [409, "group_closed"]),
        (create("dear", user="ann"), [402, "budget_exceeded"]),
    ]


async def make_one_of_everything(relay, endpoint):
    """Return what the API then says."""
    await set_up(relay)
    account = {"deadline_seconds": DECADES_SECONDS, "forward_url": f"{endpoint.url}/forward"}
    relay.configure({f"providers.replicate.{name}": value for name, value in account.items()})
    relay.configure({"callbacks.private_hosts": "127.0.0.1"})
    await relay.start()
    await make_jobs(relay)
    requests = await make_requests(relay, await make_group(relay, endpoint))
    await make_trouble(relay)
    await eventually(lambda: relay.sql("SELECT 1 FROM revocations HAVING bool_and(is_sent)"))

    # Last, a job that is unsent and whose event is still in the outbox.
    await relay.stop_all()
    # The secret before a rotation lasts a day, and no answer may change when that day is over.
    await relay.sql("UPDATE callback_secrets SET rotated_at = rotated_at - interval '2 days'")
    await relay.start(["api"])
    await relay.submit(SMALL, key="unsent")
    assert [await outcome_of(relay, request) for request, _ in requests] == [outcome for _, outcome in requests]
    timelines = [f"/v1/jobs/{job.job_id}/events" async for job in relay.client.each(calls.jobs())]
    said = await answers(relay, [*PATHS, *timelines])
    await relay.stop_all()
    return {"api_key": relay.api_key, "answers": said, "requests": requests}


# The action log would otherwise name whoever records it.
@patch("getpass.getuser", lambda: "operator")
@patch("socket.gethostname", lambda: "localhost")
async def record(cluster, scratch, folder):
    async def refuse_forwards(request):
        return web.Response(status=503 if request.path == "/forward" else 200)

    async with Endpoint(refuse_forwards) as endpoint, Relay(cluster, scratch) as relay:
        said = await make_one_of_everything(relay, endpoint)
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(scratch / "store" / "assets", folder / "store" / "assets")
        (folder / "api.json").write_bytes(orjson.dumps(said, option=orjson.OPT_INDENT_2))
        dump = [cluster.postgres.program("pg_dump"), "--inserts", "--no-owner", "--no-privileges", relay.database_url]
        lines = subprocess.run(dump, check=True, capture_output=True, text=True).stdout.splitlines(keepends=True)
        left_out = ("--", "\\", "SET transaction_timeout")  # PostgreSQL has that setting only from version 17 on.
        (folder / "ledger.sql").write_text("".join(it for it in lines if it.strip() and not it.startswith(left_out)))
        for stream in (name.removeprefix(topic(relay.settings.kafka, "")) for name in own_topics(relay.settings)):
            records = [
                {
                    "key": it.key().decode(),
                    "headers": {k: v.decode() for k, v in it.headers() or ()},
                    "value": it.value().decode(),
                }
                for it in await relay.records(stream)
            ]
            assert records, f"Nothing was written to {stream}."
            (folder / f"{stream}.jsonl").write_bytes(b"".join(orjson.dumps(it) + b"\n" for it in records))


if __name__ == "__main__":
    version = tomllib.loads((FIXTURES.parents[1] / "pyproject.toml").read_text())["project"]["version"]
    with tempfile.TemporaryDirectory() as name, LocalServers(Path(name, "servers")) as servers:
        uvloop.run(record(Cluster(servers), Path(name), FIXTURES / f"release-{version}"))
