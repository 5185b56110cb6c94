"""What was revoked, rotated or erased stays so, whichever server is lost."""

import asyncio
import shutil
from datetime import UTC, datetime

import pytest
from aiohttp import web
from confluent_kafka.admin import AdminClient

from jobrelay.client import calls
from jobrelay.kafka.revocations import send
from jobrelay.kafka.topics import EVENTS, TRANSITIONS
from jobrelay.operations.setup import prepare_servers
from jobrelay.schemas.revocations import Revocation
from jobrelay.service.logins import Logins
from tests.support import replica
from tests.support.endpoint import Endpoint
from tests.support.keys import key_id_of, revoke
from tests.support.relay import without
from tests.support.values import image
from tests.support.waiting import eventually
from tests.system.test_failover import idle, postgres  # noqa: F401

pytestmark = pytest.mark.faults


async def link_to(relay, job):
    return (await relay.client.send(calls.link(job.output_assets[0].asset_id))).url


async def revoke_links(relay, job):
    (await relay.http.delete(f"/v1/assets/{job.output_assets[0].asset_id}/link")).raise_for_status()


async def in_kafka(relay, count):
    async def enough():
        keys = {record.key().decode() for record in await relay.records("revocations")}
        return len(keys) >= count and keys

    return await eventually(enough)


async def statuses(relay, asked):
    return [(await http.get(url)).status_code for http, url in asked]


async def test_a_failover_undoes_no_revocation_and_lets_nobody_in_meanwhile(idle, postgres):  # noqa: F811
    relay = idle
    await relay.start(without("publisher"))
    publisher = await relay.start(["publisher"])
    key, old_job, browser = await relay.new_key("alice"), await relay.run(), relay.http_with()
    upload = (await relay.http.post("/v1/files", content=image("PNG"))).json()["asset_id"]
    login = await console_login(relay, key, browser)
    await asyncio.to_thread(replica.take_replica, postgres)

    new_job = await relay.run()
    links = [await link_to(relay, old_job), await link_to(relay, new_job)]
    await revoke_links(relay, old_job)
    links.append(await link_to(relay, old_job))
    await asyncio.gather(revoke_links(relay, old_job), revoke_links(relay, new_job), revoke(relay, key))
    good_link = await link_to(relay, old_job)
    await relay.client.send(calls.rotate_callback_secret(1))
    secret = await relay.client.send(calls.rotate_callback_secret(2))
    await relay.client.send(calls.erase_upload(upload))
    await asyncio.gather(in_kafka(relay, 7), relay.completions(2))
    await publisher.stop()

    await asyncio.to_thread(replica.fail_over, postgres)
    asked = [(relay.http_with(key), "/v1/jobs"), (relay.http, f"/v1/assets/{upload}"), (browser, login)]
    asked += [(browser, link) for link in (*links, good_link)]
    await asyncio.sleep(1)  # A key is remembered this long.
    assert await statuses(relay, [*asked, (relay.http_with("unknown"), "/v1/jobs")]) == [503] * 8

    await relay.start(["publisher"])
    final = [401, 404, 303, 404, 404, 404, 200]

    async def is_recovered():
        now = await statuses(relay, asked)
        assert all(status in (503, last) for status, last in zip(now, final, strict=True)), now
        return now == final

    await eventually(is_recovered)
    assert await relay.client.send(calls.callback_secret()) == secret and secret.generation == 3


async def test_a_failover_keeps_the_latest_budgets_and_pauses(idle, postgres):  # noqa: F811
    relay = idle
    await relay.start()
    for user in ("raised", "lifted", "kept"):
        await relay.client.send(calls.set_budget(user, 1))
    await asyncio.to_thread(replica.take_replica, postgres)

    for user, amount, period in (("raised", 9, "month"), ("raised", "2.50", "day"), ("new/a b", 0, "total")):
        await relay.client.send(calls.set_budget(user, amount, period))
    await relay.client.send(calls.remove_budget("lifted"))
    await relay.client.send(calls.steer_provider("replicate", "pause"))
    await eventually(lambda: is_all_sent(relay))
    await asyncio.to_thread(replica.fail_over, postgres)

    await eventually(lambda: relay.sql("SELECT FROM rate_limits WHERE paused_by IS NOT NULL"))
    budgets = await relay.sql('SELECT "user", amount::float8, period FROM budgets ORDER BY 1')
    assert budgets == [("kept", 1, "month"), ("new/a b", 0, "total"), ("raised", 2.5, "day")]


async def test_each_kind_is_in_kafka_by_the_time_it_is_confirmed(idle_relay, monkeypatch):
    relay = idle_relay
    monkeypatch.setattr("jobrelay.streams.revocations.CALLER_SECONDS", 60)
    await relay.start(["api"])  # With no publisher, only the request itself can have sent it.
    upload = (await relay.http.post("/v1/files", content=image("PNG"))).json()["asset_id"]
    for call in (
        calls.set_budget("ann", 5),
        calls.remove_budget("ann"),
        calls.steer_provider("replicate", "pause"),
        calls.rotate_callback_secret(1),
        calls.revoke_links(upload),
        calls.erase_upload(upload),
    ):
        await relay.client.send(call)
        assert await is_all_sent(relay)
    key_id = await key_id_of(relay, await relay.new_key("alice"))

    async def revokes_and_sends():
        await relay.command("keys", "revoke", key_id)
        return await is_all_sent(relay)

    await eventually(revokes_and_sends)  # The command has the usual time limit, which a busy machine may pass.
    kinds = {it["kind"] for it in await relay.events("revocations")}
    assert kinds == {"budget", "pause", "callback_secret", "links", "upload", "key"}


async def test_a_budget_is_set_although_kafka_takes_nothing(idle_relay, monkeypatch):
    relay = idle_relay
    monkeypatch.setattr("jobrelay.streams.revocations.CALLER_SECONDS", 1)
    await relay.start(["api"])
    monkeypatch.setattr("jobrelay.kafka.revocations.producer_options", lambda _: {})  # It knows no broker.
    assert (await relay.client.send(calls.set_budget("ann", 5))).amount == "5"
    assert not await is_all_sent(relay)


async def is_all_sent(relay):
    return not await relay.sql("SELECT FROM revocations WHERE NOT is_sent")


async def test_a_budget_that_reaches_kafka_late_neither_holds_nor_stays_the_last(idle_relay, monkeypatch):
    relay = idle_relay
    monkeypatch.setattr("jobrelay.streams.revocations.COMPARE_SECONDS", 0.5)
    await relay.start(["api", "publisher"])
    await relay.client.send(calls.set_budget("ann", 5))
    await eventually(lambda: is_all_sent(relay))
    late = Revocation("budget", "default/ann", 0, datetime(2020, 1, 1, tzinfo=UTC), "99 day")
    await asyncio.to_thread(send, relay.settings.kafka, [late])

    async def ends_with_the_latest():
        values = [it["value"] for it in await relay.events("revocations")]
        return "99 day" in values and values[-1] == "5 month"

    await eventually(ends_with_the_latest)
    assert (await relay.client.send(calls.budget("ann"))).period == "month"


async def console_login(relay, key, browser):
    """Log the browser in, and return a page that needs its session."""
    link = Logins(relay.settings, None).link(await key_id_of(relay, key))
    await browser.get("/console/enter", params={"token": link})
    assert (await browser.get("/console/jobs")).status_code == 200
    return "/console/jobs"


async def test_a_disk_snapshot_that_lacks_only_a_revocation_gets_it_back(idle, postgres):  # noqa: F811
    relay, data, snapshot = idle, postgres.data_dir / "data", postgres.data_dir / "snapshot"
    await relay.start()
    key = await relay.new_key("alice")
    await asyncio.to_thread(postgres.stop)
    await asyncio.to_thread(shutil.copytree, data, snapshot)
    await asyncio.to_thread(postgres.start)
    await revoke(relay, key)
    await in_kafka(relay, 1)

    await asyncio.to_thread(postgres.stop)
    shutil.rmtree(data)
    snapshot.rename(data)
    await asyncio.to_thread(postgres.start)
    await eventually(lambda: relay.sql("SELECT FROM api_keys WHERE revoked_at IS NOT NULL"))


async def test_revocations_of_the_release_before_are_sent_and_so_are_all_to_a_new_topic(idle_relay, monkeypatch):
    relay = idle_relay
    monkeypatch.setattr("jobrelay.streams.revocations.COMPARE_SECONDS", 0.5)
    await relay.start()
    job, key_id = await relay.run(), await key_id_of(relay, await relay.new_key("alice"))
    await relay.sql("UPDATE api_keys SET revoked_at = now() WHERE tenant = 'alice'")
    await relay.sql("UPDATE assets SET link_epoch = 4")
    await relay.sql("INSERT INTO callback_secrets VALUES ('alice', 3, now())")
    expected = {f"key {key_id} 0", f"links {job.output_assets[0].asset_id} 4", "callback_secret alice 3"}
    assert await in_kafka(relay, 3) == expected

    admin, name = AdminClient({"bootstrap.servers": relay.cluster.kafka.bootstrap_servers}), f"{relay.name}.revocations"
    await asyncio.wrap_future(admin.delete_topics([name])[name])
    await eventually(lambda: name not in admin.list_topics(timeout=10).topics)
    await prepare_servers(relay.settings)
    assert await in_kafka(relay, 3) == expected


async def test_a_callback_url_is_in_no_topic_and_a_recovery_restores_it(idle, postgres):  # noqa: F811
    async def take(request):
        return web.Response()

    relay = idle
    relay.configure({"callbacks.private_hosts": "127.0.0.1"})
    await relay.start()
    await asyncio.to_thread(replica.take_replica, postgres)
    async with Endpoint(take) as endpoint:
        await relay.held(callback_url=f"{endpoint.url}/a-token-in-the-path")

        async def is_published():
            return "running" in [event["state"] for event in await relay.events(TRANSITIONS)]

        await eventually(is_published)
        await asyncio.to_thread(replica.fail_over, postgres)
        await relay.sim.finish()
        await eventually(lambda: endpoint.requests)
    assert endpoint.requests[0][0] == "/a-token-in-the-path"
    topics = [await relay.completions(), await relay.events(EVENTS), await relay.events(TRANSITIONS)]
    assert all(topics) and "a-token" not in str(topics)
