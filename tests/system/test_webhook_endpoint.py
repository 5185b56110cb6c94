"""docs/webhook-endpoint.md: jobs that another application creates, seen from the provider and from a subscriber."""

import asyncio
import sys
from collections import Counter
from urllib.parse import urlsplit

import orjson
import replicate
from aiohttp import web
from replicate.webhook import WebhookSigningSecret

from jobrelay.client import calls
from jobrelay.sim.fal import FalSim
from jobrelay.sim.runpod import RunpodSim
from tests.support.endpoint import Endpoint
from tests.support.pages import blocks
from tests.support.relay import without
from tests.support.waiting import eventually
from tests.system.test_guides import BLOCKS, run

GUIDE = "webhook-endpoint#"
SECRET = "s3cret"


class OldHandler(Endpoint):
    """It checks the signature as Replicate's SDK does, with a tolerance that no late original would pass."""

    def __init__(self, secret):
        self.is_down, self.taken = True, []

        async def take(request):
            if self.is_down:
                return web.Response(status=503)
            body = await request.text()
            key = WebhookSigningSecret(key=secret)
            replicate.webhooks.validate(headers=dict(request.headers), body=body, secret=key, tolerance=300)
            self.taken.append((orjson.loads(body), request.query))
            return web.Response()

        super().__init__(take)

    def ends(self):
        return {told["id"]: query["token"] for told, query in self.taken if told["status"] == "succeeded"}


async def spawn_receiver_by_itself(relay):
    key, variables = (await run(relay, f"{GUIDE}a-receiver-by-itself")).strip(), relay.variables
    hidden = ("JOBRELAY_DATABASE__URL", "JOBRELAY_SECRET_KEY", "JOBRELAY_PROVIDERS__REPLICATE__API_KEY")
    relay.variables = {name: value for name, value in variables.items() if name not in hidden}
    relay.configure({"receiver_key": key})
    await relay.spawn(["receiver"])
    relay.variables = variables


async def subscriber_of_the_guide(relay, count):
    code = BLOCKS[f"{GUIDE}try-it/2"].text.replace('"orders"', f'"{relay.name}", topic="{relay.name}.completions"')
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-u", "-c", code, env=relay.variables, stdout=asyncio.subprocess.PIPE
    )
    try:
        async with asyncio.timeout(120):
            return [(await child.stdout.readline()).decode() for _ in range(count)]
    finally:
        child.kill()
        await child.wait()


async def everything_kept(relay):
    tables = await relay.sql("SELECT tablename FROM pg_tables WHERE schemaname = current_schema()")
    kept = [str(await relay.sql(f"SELECT * FROM {table}")).encode() for (table,) in tables]
    for stream in ("provider-events", "transitions", "completions"):
        kept += [record.value() for record in await relay.records(stream)]
    files = [*relay.folder.glob("*.log"), *(relay.folder / "store").rglob("*")]
    return b"".join(kept + [path.read_bytes() for path in files if path.is_file()])


async def test_each_job_of_the_application_is_announced_once_to_its_owner(idle_relay, monkeypatch):
    relay, sim, public_url = idle_relay, idle_relay.sim, idle_relay.url
    (relay.folder / ".jobrelay").mkdir()
    (relay.folder / ".jobrelay/env").touch()  # Its variables are set already.
    (settings,) = [block.text for block in blocks("toml") if block.name.startswith(GUIDE)]
    relay.use_file(settings.replace('api_key = "r8_..."', ""))
    create = BLOCKS[f"{GUIDE}try-it"]
    monkeypatch.setitem(
        BLOCKS, create.name, create._replace(text=create.text.replace("http://127.0.0.1:8701", sim.url))
    )
    owners = {}

    async def predict(url, owner=("default", None), script=None):
        order = str(len(owners))
        prediction = await relay.foreign_prediction(script, webhook=f"{url}?token={SECRET}&order={order}")
        owners[prediction] = (*owner, {"order": order})
        return prediction

    async def all_known():
        return await relay.sql("SELECT count(*) FROM jobs WHERE finished_at IS NOT NULL") == [(len(owners),)]

    async with OldHandler(sim.webhook_secret) as old:
        relay.configure({"providers.replicate.forward_url": old.url, "timing.callback_retry_first_seconds": 0.2})
        relay.configure({"timing.reconcile_seconds": 1, "limits.signature_age_seconds_max": 7200, "log_level": "debug"})
        await spawn_receiver_by_itself(relay)
        rest = await relay.spawn(without("receiver"))
        relay.url, bare = rest.url, f"{public_url}/webhooks/replicate"

        first = orjson.loads(await run(relay, f"{GUIDE}try-it", JOBRELAY_URL=public_url))["id"]
        owners[first] = ("default", None, {"order": "4711"})
        adas = (await run(relay, f"{GUIDE}tenants-and-users")).strip()
        sim.faults.update({"duplicate_webhook": 0.5, "reordered_webhook": 0.5})
        for _ in range(5):
            await predict(bare)
            await predict(adas, ("acme", "ada"))
        await predict(bare, script={"logs_bytes": 400_000})  # Its payload and its forward go through the store.
        forged = await relay.foreign_prediction(webhook=adas.replace(".acme.", ".rival."))
        elsewhere = await relay.foreign_prediction(webhook=f"{sim.url}/webhooks/replicate?token={SECRET}&order=old")
        await eventually(all_known, 120)

        # Five webhooks are lost while nothing but the receiver runs. One more was signed an hour ago.
        await eventually(lambda: relay.sql("SELECT FROM list_positions"))
        rest.kill()
        await relay.sql("UPDATE forwards SET due_at = now()")
        sim.faults.update({"missing_webhook": 1, "duplicate_webhook": 0, "reordered_webhook": 0})
        lost = [await predict(adas, ("acme", "ada"), {"hold": True}) for _ in range(5)]
        late = await predict(bare, script={"hold": True})
        await sim.finish(webhook=False)
        body = orjson.dumps(sim.view(sim.jobs[late], "succeeded"))
        an_hour_ago = sim.webhook_headers(body, sim.jobs[late].created_at.timestamp() - 3600)
        assert (await relay.post_webhook(body, f"{bare}?token={SECRET}", an_hour_ago)).status_code == 200
        await rest.start()
        await eventually(all_known, 120)
        assert old.requests and not old.taken

        old.is_down = False
        await relay.sql("UPDATE forwards SET due_at = now()")
        await eventually(lambda: old.ends() == dict.fromkeys(owners, SECRET), 120)
        assert late in [told["id"] for told, _ in old.taken if orjson.dumps(told) == body]

        # Two jobs were not meant for us, and only the command takes them. A third is past saving.
        assert {answer for to, _, answer, *_ in sim.deliveries if to == forged} == {401}
        expired = await relay.foreign_prediction({"hold": True})
        await sim.finish(expired)
        sim.expire(expired)
        assert (await run(relay, f"{GUIDE}lost-webhooks")).split()[-6:] == f"replicate 2 {len(owners)} 0 1 0".split()
        owners |= {forged: ("default", None, {}), elsewhere: ("default", None, {"order": "old"})}
        heard = await subscriber_of_the_guide(relay, len(owners))

    assert Counter(line.partition(" completed ")[0] for line in heard) == Counter(
        " ".join(map(str, owner)) for owner in owners.values()
    )
    jobs = [event["data"] for event in await relay.events()]
    assert Counter(job["provider_job_id"] for job in jobs) == Counter(it for it, _ in sim.bills if it != expired)
    for job in jobs:
        assert (job["tenant"], job["user"], job["metadata"]) == owners[job["provider_job_id"]]
        assert [file["sha256"] for file in job["output_assets"]] == sim.file_sha256s(job["provider_job_id"])
    assert not {to for to, *_ in sim.deliveries} & set(lost)
    kept = await everything_kept(relay)
    assert b"4711" in kept and SECRET.encode() not in kept and adas.rpartition(".")[2].encode() not in kept


async def test_the_list_is_read_from_its_position_and_gives_up_no_job_that_may_be_our_own(idle_relay):
    relay, sim = idle_relay, idle_relay.sim
    relay.configure({"providers.replicate.adopt_into": "legacy", "providers.replicate.adopt_listed": "all"})
    relay.configure({"timing.reconcile_seconds": 0.2})
    sim.faults.clock_offset_seconds = -7200
    await relay.foreign_prediction({"shape": "text"})
    sim.faults.clock_offset_seconds = -1800
    during_outage = await relay.foreign_prediction({"shape": "text"})
    await relay.sql("INSERT INTO list_positions VALUES ('replicate', now() - interval '1 hour', now())")
    sim.faults.update({"clock_offset_seconds": 0, "echo_webhook": False, "missing_webhook": 1, "lost_create_reply": 1})
    await relay.start()
    await relay.completions()
    job = await relay.submit()
    review, (*_, ours) = await relay.review("no_proof"), sim.predictions
    sim.faults.lost_create_reply = 0
    theirs = await relay.foreign_prediction()

    async def both_have_waited():
        rows = await relay.sql(
            "SELECT provider_job_id FROM unmatched_events WHERE parked_at < now() - interval '2.5 s'"
        )
        return set(rows) == {(ours,), (theirs,)}

    await eventually(both_have_waited)
    await relay.resolve(review, "bind", ours)
    announced = {it["data"]["provider_job_id"]: it["data"]["tenant"] for it in await relay.completions(3)}
    assert announced == {during_outage: "legacy", ours: job.tenant, theirs: "legacy"}


async def test_fal_and_runpod_get_their_models_and_a_url_opens_no_other_job(idle_relay):
    relay = idle_relay
    adopting = {"adopt_into": "default", "adopt_metadata": ["order"]}
    fal = await relay.add_account(
        "fal", FalSim(), user_id=FalSim.user_id, adopt_model=FalSim.model, adopt_listed="all", **adopting
    )
    runpod = await relay.add_account("runpod", RunpodSim(), adopt_model="$.input.endpoint", **adopting)
    relay.configure({"timing.reconcile_seconds": 0.5})
    fal.faults.null_payload = True  # So its result has to be read.
    await relay.start()
    alice = relay.http_with(await relay.new_key("alice"))

    async def url(provider, **named):
        return (await relay.client.send(calls.webhook_url(provider, tenant="alice", **named))).url

    async def at_fal(**params):
        key = {"Authorization": f"Key {fal.api_key}"}
        answer = await relay.http.post(f"{fal.base_url}/{fal.model}", params=params, json=fal.job_input(), headers=key)
        return answer.json()["request_id"]

    async def at_runpod(webhook, **fields):
        body = {"input": runpod.job_input() | fields, "webhook": webhook}
        answer = await relay.http_with(runpod.api_key).post(f"{runpod.base_url}/{runpod.model}/run", json=body)
        return answer.json()["id"]

    nameless = await at_runpod(await url("runpod", user="di") + "?order=4")
    expected = {
        await at_fal(): ("default", None, fal.model, {}),
        await at_runpod(await url("runpod", model=runpod.model) + "&order=2"): (
            *("alice", None, runpod.model),
            {"order": "2"},
        ),
        await at_runpod(await url("runpod", user="é/ü?"), endpoint=runpod.model): ("alice", "é/ü?", runpod.model, {}),
    }
    await relay.completions(len(expected))
    await relay.restart({"providers.fal.adopt_listed": "none"})
    expected[await at_fal(fal_webhook=await url("fal", user="cy") + "?order=1")] = (
        "alice",
        "cy",
        fal.model,
        {"order": "1"},
    )
    await relay.completions(len(expected))
    assert await relay.sql("SELECT provider_job_id FROM unmatched_events") == [(nameless,)]

    by_id = {"provider": "runpod", "provider_job_id": nameless, "model": runpod.model}
    refusals = [
        (relay.http_with(await relay.new_key("default")).post("/v1/jobs", json=by_id), "provider_job_taken"),
        (alice.get("/v1/providers/runpod/webhook-url"), "adoption_not_allowed"),
        (alice.get("/v1/providers/fal/webhook-url", params={"model": "no model"}), "invalid_model"),
        (relay.post_webhook({"id": nameless, "status": "FAILED"}, "/webhooks/runpod", {}), "token_required"),
        (relay.post_webhook({}, urlsplit(await url("fal")).path.replace("/fal/", "/runpod/"), {}), "token_invalid"),
        (relay.post_webhook({"id": "a", "status": "failed"}, await url("replicate"), {}), "signature_missing"),
        (
            relay.post_webhook(
                {"id": "a", "status": "failed", "webhook": await url("replicate", user="cy")}, await url("replicate")
            ),
            "url_mismatch",
        ),
    ]
    assert [(await request).json()["code"] for request, _ in refusals] == [code for _, code in refusals]

    await relay.restart({"providers.runpod.adopt_model": runpod.model})
    expected[nameless] = ("alice", "di", runpod.model, {"order": "4"})
    jobs = [event["data"] for event in await relay.completions(len(expected))]
    assert {it["provider_job_id"]: (it["tenant"], it["user"], it["model"], it["metadata"]) for it in jobs} == expected
    assert all(job["output_assets"] for job in jobs)
