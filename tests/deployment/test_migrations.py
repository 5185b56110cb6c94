import asyncio

import pytest

from jobrelay.ledger.database import Database
from jobrelay.ledger.migrate import MIGRATIONS, check_migrated, migrate
from jobrelay.schemas.errors import JobrelayError, Unavailable
from tests.support.waiting import eventually


async def sessions(relay, opening):
    """The server processes whose latest statement begins so."""
    found = "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND starts_with(query, %s)"
    return [pid for (pid,) in await relay.sql(found, opening)]


@pytest.fixture
def next_release(monkeypatch, tmp_path):
    """Gives this release one more migration."""

    def add(text):
        (tmp_path / "9000_next.sql").write_text(text)
        monkeypatch.setitem(MIGRATIONS, 9000, tmp_path / "9000_next.sql")

    return add


async def test_several_processes_migrate_at_once_and_each_thing_is_made_once(idle_relay, s3_server):
    relay = idle_relay
    url = relay.cluster.create_database(f"{relay.name}_empty")
    await relay.sql(f"ALTER DATABASE {relay.name}_empty SET default_transaction_isolation = 'serializable'")
    relay.database_url = url
    relay.configure({"database.url": url, "kafka.topic_prefix": f"{relay.name}.new"})
    relay.configure({f"storage.{name}": value for name, value in s3_server.settings(relay.name).items()})

    async def all_are_waiting():
        return len(await sessions(relay, "SELECT pg_try_advisory")) == 3

    async with relay.holding_locks("SELECT pg_advisory_xact_lock(hashtextextended('jobrelay migrations', 0))"):
        running = asyncio.gather(*(relay.command("migrate") for _ in range(3)))
        await eventually(all_are_waiting, 60)
    said = "".join(done.stderr for done in await running)
    assert (said.count("Applied"), said.count("Created the topic")) == (len(MIGRATIONS), 7)
    await relay.store().check()

    await relay.sql("INSERT INTO migrations (number, name) VALUES (9999, 'from the future')")
    assert "newer than this release" in (await relay.command("migrate", expect=1)).stderr


async def test_jobs_run_while_a_migration_waits_for_a_backup_and_a_process_starts_on_the_newer_tables(
    relay, next_release, monkeypatch, caplog
):
    monkeypatch.setattr("jobrelay.ledger.migration_steps._TRIES_BEFORE_WARNING", 1)
    next_release("ALTER TABLE jobs ADD COLUMN colour text; ALTER TABLE tasks ADD COLUMN colour text;")
    async with relay.holding_locks("LOCK TABLE jobs IN ACCESS SHARE MODE"):
        migrating = asyncio.create_task(migrate(Database(relay.settings)))
        await eventually(lambda: "holds up `ALTER TABLE jobs`" in caplog.text)
        during = await relay.run()
        assert not migrating.done()
    assert await migrating == ["9000_next.sql"]

    await relay.sql("UPDATE jobs SET colour = 'red'")
    monkeypatch.delitem(MIGRATIONS, 9000)
    await relay.restart()
    await relay.assert_promises([during, await relay.submit()])
    await relay.http.delete(f"/v1/jobs/{during.job_id}")
    assert await relay.sql("SELECT colour FROM jobs WHERE erased_at IS NOT NULL") == [("red",)]


async def test_a_migration_that_dies_in_an_index_build_resumes_there(idle_relay, next_release):
    relay, database = idle_relay, Database(idle_relay.settings)
    await relay.sql("CREATE TABLE things AS SELECT generate_series(1, 25) AS number")
    next_release("""
        ALTER TABLE things ADD COLUMN note text;  -- It can run only once; a second time would fail.
        CREATE INDEX unnoted ON things (number) WHERE note IS NULL;
        UPDATE things SET note = 'a; -- 100%' WHERE number IN (SELECT number FROM things WHERE note IS NULL LIMIT 10);
    """)
    is_valid = "SELECT indisvalid FROM pg_index WHERE indexrelid = to_regclass('unnoted')"

    # The build waits for this older snapshot.
    async with relay.holding_locks("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT FROM budgets"):
        migrating = asyncio.create_task(migrate(database))
        await eventually(lambda: relay.sql(is_valid))
        await relay.sql("INSERT INTO things VALUES (26)")
        await relay.sql("SELECT pg_terminate_backend(%s)", *await sessions(relay, "CREATE INDEX CONCURRENTLY"))
        with pytest.raises(Unavailable):
            await migrating
    assert await relay.sql(is_valid) == [(False,)]
    with pytest.raises(JobrelayError, match="out of date"):
        await check_migrated(database)

    assert await migrate(database) == ["9000_next.sql"]
    assert await relay.sql(is_valid) == [(True,)]
    batches = await relay.sql("SELECT note, count(*) FROM things GROUP BY note, xmin::text ORDER BY 2")
    assert batches == [("a; -- 100%", 6), ("a; -- 100%", 10), ("a; -- 100%", 10)]
