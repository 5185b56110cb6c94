import base64
import hashlib
import time

import orjson
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from jobrelay.client import calls
from jobrelay.sim.fal import FalSim
from tests.support.endpoint import Endpoint
from tests.support.facade import Inbox
from tests.support.waiting import eventually

QUERY = "order=a%26b+c&order=2"
QUICK = {"timing.callback_retry_first_seconds": 0.2, "providers.replicate.adopt_into": "default"}


async def waiting(relay):
    return [subject for (subject,) in await relay.sql("SELECT subject FROM forwards ORDER BY id")]


async def until_waiting(relay, subjects):
    async def are_waiting():
        return await waiting(relay) == subjects

    await eventually(are_waiting, 60)


async def test_the_old_handler_gets_its_webhooks_unchanged_and_in_order(idle_relay):
    relay, sim = idle_relay, idle_relay.sim
    taken, refused = [], {"order", "picky", "erased", "never"}

    async def take(request):
        told = orjson.loads(await request.read())
        if told["id"] in refused or (told["id"], told["status"]) == ("picky", "processing"):
            return web.Response(status=500)
        taken.append((told["id"], told["status"], request.rel_url.raw_query_string))
        return web.Response()

    async def send(name, *statuses, **fields):
        for status in statuses:
            assert (await relay.post_webhook({"id": name, "status": status, **fields})).status_code == 200

    async with Endpoint(take) as old:
        relay.configure({**QUICK, "providers.replicate.forward_url": f"{old.url}/hooks"})
        await relay.start()
        body = b'{"id": "spaced",\n "status": "processing", "input": {"seed": 1.50, "text": "\\u00e9"}}'
        assert (await relay.post_webhook(body, f"/webhooks/replicate?{QUERY}")).status_code == 200
        assert (await relay.post_webhook(body + b" ", headers=sim.webhook_headers(body))).status_code == 401
        await relay.run()
        await eventually(lambda: taken)
        assert [(path, sent) for path, _, sent in old.requests] == [("/hooks", body)]
        assert taken == [("spaced", "processing", QUERY)]

        await send("order", "starting", "processing", "processing", "failed")
        await until_waiting(relay, ["order"] * 3)
        await relay.stop_all()  # So that the handler recovers between two tries, and not within one.
        refused -= {"order", "picky"}
        await relay.start()
        await until_waiting(relay, [])
        await send("picky", "processing", "failed")
        await eventually(lambda: len(set(taken)) == 5, 60)
        # Forwarding is at least once. A restart that comes before the offsets' commit reads the last events again.
        assert [it[:2] for it in dict.fromkeys(taken)] == [
            ("spaced", "processing"),
            *(("order", status) for status in ("starting", "processing", "failed")),
            ("picky", "failed"),
        ]

        # Neither erasure nor giving up leaves anything behind, in the ledger or the store.
        await send("erased", "failed", logs="x" * 100_000)
        await until_waiting(relay, ["erased"])
        await send("never", "failed", logs="x" * 100_000)

        async def both_have_ended():
            return {"erased", "never"} <= {it["data"]["provider_job_id"] for it in await relay.events()}

        await eventually(both_have_ended)
        assert len(await relay.objects("inbox/")) == 2
        (erased,) = (await relay.client.send(calls.jobs(provider_job_id="erased"))).items
        await relay.client.send(calls.erase_job(erased.job_id))
        assert await waiting(relay) == ["never"]
        await relay.sql("UPDATE forwards SET created_at = now() - interval '25 hours'")
        await until_waiting(relay, [])

        async def store_is_empty():
            return not await relay.objects("inbox/")

        await eventually(store_is_empty)


async def test_a_late_webhook_of_fal_passes_with_our_keys_and_a_recovery_loses_none(idle_relay):
    relay = idle_relay
    async with Inbox() as old:
        old.status = 503
        fal = await relay.add_account("fal", FalSim(), user_id=FalSim.user_id, forward_url=old.url)
        relay.configure({**QUICK, "limits.signature_age_seconds_max": 7200})
        await relay.start()
        body, an_hour_ago = b'{"request_id": "r1", "status": "OK", "payload": {}}', time.time() - 3600
        signed = fal.webhook_headers(body, an_hour_ago, "r1")
        assert (await relay.post_webhook(body, "/webhooks/fal", signed)).status_code == 200
        await eventually(lambda: len(old.requests) >= 2)
        keys = (await relay.http_with().get("/webhooks/fal/jwks.json")).json()["keys"]

        await relay.stop_all()
        await relay.sql("DELETE FROM forwards; UPDATE publisher SET log_offsets = NULL")
        await relay.command("recover", "--force")
        assert await waiting(relay) == ["r1"]

    # The first try is the original, under fal's newest key. The second is under ours, which follows it.
    for (_, headers, sent), key, is_late in zip(old.requests[:2], keys[-2:], (True, False), strict=True):
        parts = [headers[f"X-Fal-Webhook-{name}"] for name in ("Request-Id", "User-Id", "Timestamp")]
        public_key = Ed25519PublicKey.from_public_bytes(base64.urlsafe_b64decode(key["x"] + "=="))
        message = "\n".join([*parts, hashlib.sha256(sent).hexdigest()]).encode()
        public_key.verify(bytes.fromhex(headers["X-Fal-Webhook-Signature"]), message)
        assert sent == body and (int(parts[2]) < an_hour_ago + 300) == is_late
