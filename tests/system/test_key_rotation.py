"""`secret_key` is rotated: whatever one step's processes make, those of the steps beside it accept."""

import re
from pathlib import Path

import pytest
from aiohttp import web

import jobrelay
from jobrelay.adapters.registry import open_adapters
from jobrelay.adapters.resigning import Resigner
from jobrelay.client import calls, verify_callback
from jobrelay.net.sealing import Webhook, WebhookSealer, seal, unseal
from jobrelay.net.tokens import WebhookTokens, receiver_keys
from jobrelay.server.reloading import Reload
from jobrelay.service.logins import Logins
from jobrelay.sim.fal import FalSim
from tests.support.console import csrf_in
from tests.support.endpoint import Endpoint
from tests.support.keys import key_id_of
from tests.support.relay import SECRET_KEY, without
from tests.support.values import settings_with
from tests.support.waiting import eventually

OLD, NEW = SECRET_KEY, "the key that replaces it"
STEPS = [
    {"secret_key": key, "secret_key_fallbacks": fallback}
    for key, fallback in ((OLD, ""), (OLD, NEW), (NEW, OLD), (NEW, ""))
]
BEFORE, ADDED, SWAPPED, DROPPED = STEPS


def move(relay, node, step):
    relay.configure(step)
    node.process.reload(Reload(relay.settings))


async def take(request):
    return web.Response()


def test_only_what_seals_reads_the_one_key():
    """All else takes `secret_keys`, and so accepts the fallbacks."""
    sources = {path: path.read_text() for path in Path(jobrelay.__file__).parent.rglob("*.py")}
    lines = [
        line for text in sources.values() for line in text.splitlines() if re.search(r"settings\.secret_key\b", line)
    ]
    assert lines and [line for line in lines if not re.search(r"\bseal\(|access_key", line)] == []


async def test_links_tokens_streams_logins_and_webhook_urls_pass_between_steps(idle_relay):
    relay, anyone = idle_relay, idle_relay.http_with()
    relay.configure({"providers.replicate.adopt_into": "default"})
    node, key_id = await relay.start(), await key_id_of(relay, relay.api_key)
    job, running = await relay.run(), await relay.held()

    async def make():
        asset_id, facade = job.output_assets[0].asset_id, "/replicate/v1/predictions"
        return {
            "link": (await relay.client.send(calls.link(asset_id))).url,
            "ready link": (await relay.client.send(calls.get(job.job_id, links=True))).output_assets[0].url,
            "facade's link": (await relay.http.get(f"{facade}/{job.job_id}")).json()["output"][0],
            "stream": (await relay.http.get(f"{facade}/{running.job_id}")).json()["urls"]["stream"],
            "token": (await relay.client.send(calls.token(job_ids=[job.job_id]))).token,
            "login": Logins(relay.settings, None).link(key_id, 2**32 + next(relay._numbers)),
            "tenant's URL": (await relay.client.send(calls.webhook_url("replicate"))).url,
        }

    async def accepted(made):
        async with anyone.stream("GET", made["stream"]) as stream:
            answers = {"stream": stream}
        answers |= {name: await anyone.get(url) for name, url in made.items() if name.endswith("link")}
        answers["token"] = await relay.http_with(made["token"]).get(f"/v1/jobs/{job.job_id}")
        answers["login"] = await relay.http_with().get("/console/enter", params={"token": made["login"]})
        answers["tenant's URL"] = await relay.post_webhook({"id": "p", "status": "starting"}, made["tenant's URL"])
        return {name for name, answer in answers.items() if answer.status_code < 400}

    for maker, taker, is_good in (
        (BEFORE, ADDED, True),
        (ADDED, BEFORE, True),
        (BEFORE, SWAPPED, True),
        (SWAPPED, ADDED, True),
        (SWAPPED, DROPPED, True),
        (BEFORE, DROPPED, False),
    ):
        move(relay, node, maker)
        made = await make()
        move(relay, node, taker)
        assert await accepted(made) == (set(made) if is_good else set()), (maker, taker)


async def test_a_console_session_and_its_open_form_outlast_the_key(relay):
    browser = relay.http_with()
    await browser.get(
        "/console/enter", params={"token": Logins(relay.settings, None).link(await key_id_of(relay, relay.api_key))}
    )
    csrf = csrf_in(await browser.get("/console/jobs"))
    move(relay, relay.nodes[0], DROPPED)
    assert (await browser.post("/console/logout", data={"csrf": "0" * 64})).status_code == 403
    assert (await browser.post("/console/logout", data={"csrf": csrf})).status_code == 303


@pytest.mark.parametrize(("sending", "receiving"), [(ADDED, SWAPPED), (SWAPPED, ADDED)], ids=["old", "new"])
async def test_open_jobs_and_callbacks_go_on_between_processes_at_different_steps(idle_relay, sending, receiving):
    relay, secrets = idle_relay, []
    relay.configure({"callbacks.private_hosts": "127.0.0.1", "timing.poll_first_with_webhooks_seconds": 600})
    relay.configure(receiving)
    await relay.start(["api", "receiver", "processor"])
    secrets.append((await relay.client.send(calls.callback_secret())).secret)
    relay.configure(sending)
    other = await relay.start(without("receiver", "processor", "poller"))
    secrets.append((await relay.client_with(relay.api_key, other.url).send(calls.callback_secret())).secret)

    async with Endpoint(take) as endpoint:
        job = await relay.run(callback_url=endpoint.url)
        await eventually(lambda: endpoint.requests)
    _, headers, body = endpoint.requests[0]
    assert (job.state, len(set(secrets))) == ("completed", 2)
    assert [verify_callback(secret, headers, body).subject for secret in secrets] == [job.job_id] * 2


async def test_a_lost_create_from_before_the_swap_is_still_proved(idle_relay):
    relay = idle_relay
    relay.configure({"timing.proof_grace_seconds": 120})
    relay.sim.faults.update({"lost_create_reply": 1, "missing_webhook": 1, "list_delay_seconds": 600})
    await relay.start()
    job = await relay.submit()
    await eventually(lambda: relay.sim.bills)
    await relay.restart(SWAPPED)
    relay.sim.faults.update({"list_delay_seconds": 0})
    await relay.sql("UPDATE tasks SET due_at = now() WHERE kind = 'lookup' AND lease_id IS NULL")
    assert (await relay.ended(job)).state == "completed" and len(relay.sim.bills) == 1 and not await relay.reviews()


IDEMPOTENT = """
[providers.acme]
kind = "http"
api_key = "acme-key"
create = { call = "POST /jobs", body = { hook = "{webhook_url}" }, idempotency_header = "Idempotency-Key" }
status = "GET /jobs/{id}"
states = { completed = "done" }
webhook = { scheme = "token" }
"""


async def test_an_idempotent_create_is_repeated_as_the_old_key_signed_it(idle_relay):
    relay = idle_relay

    async def provider(request):
        first, *repeats = (body for path, _, body in acme.requests if path == "/jobs")
        if not repeats:
            move(relay, relay.nodes[0], SWAPPED)
            return web.Response(status=504)
        is_same = repeats[-1] == first
        return web.json_response({"id": "1", "status": "done"} if is_same else {}, status=200 if is_same else 422)

    async with Endpoint(provider) as acme:
        relay.use_file(IDEMPOTENT)
        relay.configure({"providers.acme.base_url": acme.url})
        await relay.start()
        job = await relay.ended(await relay.client.submit("acme", "film", {}, key="a"))
    assert (job.state, len({body for path, _, body in acme.requests if path == "/jobs"})) == ("completed", 2)


def test_what_is_sealed_opens_while_its_key_is_listed():
    before, added, swapped, dropped = (settings_with(**step) for step in STEPS)
    webhook = Webhook("a=1", {}, b"{}")
    for maker, taker, opens in ((before, swapped, True), (swapped, added, True), (before, dropped, False)):
        url = seal(maker.secret_key.get_secret_value(), "job_1", "https://hooks.test")
        assert unseal(taker, "job_1", url) == ("https://hooks.test" if opens else None)
        assert WebhookSealer(taker).unseal(WebhookSealer(maker).seal(webhook)) == (webhook if opens else None)


async def test_a_receiver_by_itself_takes_every_key(tenant, monkeypatch):
    relay = tenant
    monkeypatch.setitem(relay.variables, "JOBRELAY_SECRET_KEY_FALLBACKS", NEW)
    alone = settings_with(receiver_key=(await relay.command("keys", "receiver")).stdout.strip())
    job_id = "job_" + "1" * 26
    for key in (OLD, NEW):
        assert WebhookTokens(*receiver_keys(alone)).read("a", WebhookTokens(key).make("a", job_id, 1)) == (job_id, 1)


async def test_the_keys_that_sign_forwards_are_published_before_and_after_their_turn():
    async with FalSim() as fal:
        published = []
        for step in STEPS:
            settings = settings_with(providers={"fal": fal.account()}, **step)
            (adapter,) = open_adapters(settings).values()
            published.append({key["x"] for key in (await Resigner(settings, adapter).key_set())["keys"]})
            await adapter.close()
    before, added, swapped, dropped = published
    assert before != dropped and added == swapped == before | dropped
