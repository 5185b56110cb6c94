import asyncio
import os
import shutil
import statistics
import time
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import timedelta
from types import SimpleNamespace

import psycopg
import pytest

from jobrelay.ledger import auditing
from jobrelay.ledger.database import Database
from jobrelay.ledger.migrate import MIGRATIONS, check_migrated, migrate
from jobrelay.ledger.signals import Signals
from jobrelay.local.postgres import LocalPostgres
from jobrelay.operations.setup import open_database
from jobrelay.runtime.loops import IDLE_SECONDS, Alarm
from jobrelay.schemas.errors import Unavailable
from tests.support.certificates import Authority
from tests.support.pgbouncer import LocalPgBouncer
from tests.support.relay import Relay, without
from tests.support.waiting import eventually


@pytest.fixture
def pgbouncer(idle_relay, tmp_path):
    server = LocalPgBouncer(tmp_path / "pgbouncer", idle_relay.cluster.postgres)
    server.start()
    yield server
    server.kill()


@asynccontextmanager
async def running_signals(settings):
    stop = asyncio.Event()
    async with open_database(settings) as database:
        signals = Signals(database)
        running = asyncio.create_task(signals.run(stop))
        yield signals
        stop.set()
        await running


async def usual_wake_up_seconds(sender, hearer, topic):
    alarm, seconds = Alarm(), []
    hearer.subscribe(topic, alarm)
    for _ in range(5):
        start = time.monotonic()
        sender.emit(topic)
        await alarm.wait(IDLE_SECONDS)
        seconds.append(time.monotonic() - start)
    return statistics.median(seconds)


async def test_the_main_job_behind_pgbouncer_in_transaction_mode(idle_relay, pgbouncer):
    relay, direct = idle_relay, idle_relay.settings
    await relay.sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    await relay.sql(f"ALTER DATABASE {relay.name} SET timezone = 'Asia/Tokyo'")
    pooled_url = pgbouncer.in_front_of(relay.database_url)
    relay.configure({"database.url": pooled_url})
    applied = await asyncio.gather(*(migrate(Database(relay.settings)) for _ in range(4)))
    assert sorted(map(len, applied)) == [0, 0, 0, len(MIGRATIONS)]

    relay.client = relay.client_with(await relay.new_key("default", role="operator"))
    nodes = [await relay.start(["api", "receiver"]), await relay.start(without("api", "receiver"))]
    jobs = await relay.assert_promises(await relay.submit_many(30))
    assert {(job.state, job.created_at.utcoffset()) for job in jobs} == {("completed", timedelta(0))}

    # The audit of one process sees the open transaction of another.
    async with nodes[0].process.ledger.database.transaction() as transaction:
        await transaction.start()
        assert await auditing.settled_before(nodes[1].process.ledger.database) <= transaction.now
    await relay.stop_all()

    async with AsyncExitStack() as stack:
        pooled, other, unpooled = [
            await stack.enter_async_context(running_signals(it)) for it in (relay.settings, relay.settings, direct)
        ]
        for topic, (sender, hearer) in enumerate([(pooled, other), (pooled, unpooled), (unpooled, pooled)]):
            assert await usual_wake_up_seconds(sender, hearer, str(topic)) < IDLE_SECONDS / 5

    # Another application of the same pool inherits nothing from ours.
    with psycopg.connect(pooled_url) as connection:
        left = """SELECT current_setting('TimeZone'), current_setting('enable_seqscan'),
                  (SELECT count(*) FROM pg_prepared_statements), (SELECT count(*) FROM pg_listening_channels())"""
        assert connection.execute(left).fetchall() == [("Asia/Tokyo", "on", 0, 0)]


@pytest.mark.long
async def test_an_outage_of_postgresql_or_of_pgbouncer_is_waited_out(idle_relay, pgbouncer):
    relay = idle_relay
    relay.configure({"database.url": pgbouncer.in_front_of(relay.database_url)})
    await relay.start()
    jobs = []
    for server in (relay.cluster.postgres, pgbouncer):
        jobs.append(await relay.held())
        await asyncio.to_thread(server.kill)
        await relay.sim.finish()
        await asyncio.to_thread(server.start)
        await relay.ended(jobs[-1], 120)
    await relay.assert_promises(jobs)


@pytest.fixture
def postgres_with_tls(tmp_path):
    """It takes no connection without TLS and a client's certificate."""
    server, authority = LocalPostgres(tmp_path / "postgres"), Authority(tmp_path / "tls")
    server.start()
    data = server.data_dir / "data"
    for file in (*authority.issue("server"), authority.file):
        os.chown(shutil.copy(file, data), data.stat().st_uid, data.stat().st_gid)
    (data / "postgresql.auto.conf").write_text(f"ssl = on\nssl_ca_file = '{authority.file.name}'\n")
    (data / "pg_hba.conf").write_text("hostssl all all 127.0.0.1/32 scram-sha-256 clientcert=verify-ca\n")
    with psycopg.connect(server.url) as connection:
        connection.execute("CREATE USER plain PASSWORD 'plain'; GRANT CREATE ON SCHEMA public TO plain")
        connection.execute("SELECT pg_reload_conf()")
    yield server, authority
    server.kill()


async def test_the_main_job_on_postgresql_with_tls_and_no_superuser(cluster, postgres_with_tls, tmp_path):
    server, authority = postgres_with_tls
    certificate, key = authority.issue("jobrelay")
    url = f"postgresql://plain:plain@127.0.0.1:{server.port}/jobrelay"
    url += f"?sslmode=verify-full&sslrootcert={authority.file}&sslcert={certificate}&sslkey={key}"

    def takes_tls():
        try:
            psycopg.connect(url).close()
        except psycopg.OperationalError:
            return False
        return True

    await eventually(takes_tls)
    await asyncio.to_thread(cluster.ensure_running)
    servers = SimpleNamespace(kafka=cluster.kafka, create_ledger=lambda name: url, drop_database=lambda name: None)
    async with Relay(servers, tmp_path) as relay:
        await relay.start()
        await relay.assert_promises(await relay.submit_many(5))
        # A direct connection keeps its prepared statements, and writes no wake-up to the table.
        async with relay.nodes[0].process.ledger.database.transaction() as transaction:
            await transaction.start()
            assert await transaction.rows("read_signals") == []
            assert not transaction._borrower._connection.behind_pooler

        stranger = Authority(tmp_path / "tls", "stranger")
        for wrong, cause in [
            (url.replace(str(authority.file), str(stranger.file)), "certificate verify failed"),
            (url.replace("127.0.0.1", "localhost") + "&hostaddr=127.0.0.1", "does not match host name"),
            (f"{server.url}?sslmode=disable", "no encryption"),
        ]:
            relay.configure({"database.url": wrong})
            with pytest.raises(Unavailable, match=cause):
                await check_migrated(Database(relay.settings))
