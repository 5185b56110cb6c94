"""A process is ready when its own roles can do their main work."""

import asyncio

from jobrelay.server.readiness import NEEDS, Readiness
from jobrelay.server.roles import ROLES
from tests.support.metrics import scrape
from tests.support.relay import without
from tests.support.waiting import eventually


async def unready(relay, nodes):
    answers = await asyncio.gather(*(relay.http.get(f"{node.url}/readyz") for node in nodes.values()))
    return {name for name, answer in zip(nodes, answers, strict=True) if answer.status_code == 503}


async def test_with_the_store_down_creates_and_webhooks_are_still_taken(idle_relay):
    relay, folder = idle_relay, idle_relay.folder / "store"
    nodes = {"all": await relay.start(), "rest": await relay.start(without("api", "receiver", "processor"))}
    nodes |= {role: await relay.start([role]) for role in ("api", "receiver", "finalizer", "notifier")}
    assert await unready(relay, nodes) == set()
    await scrape(relay.http, until=lambda it: it.total("store_up") == 1)

    folder.rename(relay.folder / "away")
    folder.touch()
    assert await unready(relay, nodes) == {"rest", "finalizer"}

    async def names_the_store():
        """A server that is not needed may show its last verdict."""
        return (await relay.http.get("/readyz")).json()["storage"] == "failing"

    await eventually(names_the_store)
    page = await scrape(relay.http, until=lambda it: (it.total("store_up"), it.total("server_up")) == (0, 2))
    assert (page.total("halted"), page.total("lost_jobs")) == (0, 0)
    job = await relay.submit()
    await eventually(lambda: ("succeeded", 200) in [it[1:3] for it in relay.sim.deliveries])

    folder.unlink()
    (relay.folder / "away").rename(folder)
    assert (await relay.ended(job)).output_assets and await unready(relay, nodes) == set()


async def test_a_ledger_that_takes_no_create_leaves_only_the_receiver_ready(idle_relay):
    relay = idle_relay
    nodes = {role: await relay.start([role]) for role in ("api", "receiver", "submitter")}
    for change, verdict in (("checked_on = 'another server'", "unchecked"), ("halted = 'for a test'", "halted")):
        await relay.sql(f"UPDATE publisher SET {change}")
        assert await unready(relay, nodes) == {"api", "submitter"}
        assert (await relay.http.get("/readyz")).json()["publisher"] == verdict
        await scrape(relay.http, until=lambda it: it.total("halted") == 1)


async def test_a_server_that_hangs_holds_up_no_role_that_can_do_without_it():
    calls = []

    async def hangs():
        calls.append(asyncio.current_task())
        await asyncio.Event().wait()

    async def answers():
        return None

    assert set(NEEDS) == set(ROLES)
    readiness = Readiness(["api"], {"database": answers, "publisher": answers, "kafka": hangs})
    for _ in range(2):
        assert await readiness() == (True, {"database": "ok", "publisher": "ok", "kafka": "unknown"})
    [only_call] = calls
    only_call.cancel()
