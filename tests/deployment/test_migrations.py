import asyncio

from jobrelay.ledger.migrate import MIGRATIONS
from tests.support.waiting import eventually


async def test_several_processes_migrate_at_once_and_each_thing_is_made_once(idle_relay, s3_server):
    relay = idle_relay
    url = relay.cluster.create_database(f"{relay.name}_empty")
    await relay.sql(f"ALTER DATABASE {relay.name}_empty SET default_transaction_isolation = 'serializable'")
    relay.database_url = url
    relay.configure({"database.url": url, "kafka.topic_prefix": f"{relay.name}.new"})
    relay.configure({f"storage.{name}": value for name, value in s3_server.settings(relay.name).items()})

    async def all_are_waiting():
        waiting = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND wait_event = 'advisory'"
        return await relay.sql(waiting) == [(3,)]

    async with relay.holding_locks("SELECT pg_advisory_xact_lock(hashtextextended('jobrelay migrations', 0))"):
        running = asyncio.gather(*(relay.command("migrate") for _ in range(3)))
        await eventually(all_are_waiting, 60)
    said = "".join(done.stderr for done in await running)
    assert (said.count("Applied"), said.count("Created the topic")) == (len(MIGRATIONS), 7)
    await relay.store().check()

    await relay.sql("INSERT INTO migrations (number, name) VALUES (9999, 'from the future')")
    assert "newer than this release" in (await relay.command("migrate", expect=1)).stderr
