"""A billing subscriber, as docs/subscribing.md tells it. What is owed is counted at the simulated provider."""

import asyncio
import random
import secrets
from collections import Counter
from contextlib import ExitStack
from decimal import Decimal
from types import SimpleNamespace

import psycopg
import pytest
from aiohttp import web

from jobrelay.client import calls
from jobrelay.client.inbox import CREATE_TABLE, Inbox
from jobrelay.local.ports import free_port
from tests.support.endpoint import Endpoint
from tests.support.forks import Fork
from tests.support.nodes import clean_environment
from tests.support.pages import ROOT, blocks
from tests.support.relay import MODEL
from tests.support.waiting import eventually

GUIDE = {block.name.removeprefix("subscribing#"): block.text for block in blocks("sh", "python", "toml")}
PRICE = Decimal("0.015")
# A charge and its commit each take a while, so that kills land in both.
SLOW_CHARGES = """
CREATE TABLE charges (job_id text, tenant text, customer text, amount numeric, currency text);
CREATE FUNCTION dawdle() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(0.02); RETURN NULL; END';
CREATE TRIGGER at_insert AFTER INSERT ON charges FOR EACH ROW EXECUTE FUNCTION dawdle();
CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON charges INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION dawdle();
"""
# This does what the restore of an old backup would.
GO_BACK_TO_TEN_CHARGES = """
DELETE FROM jobrelay_inbox WHERE event_id IN (SELECT event_id FROM jobrelay_inbox ORDER BY handled_at OFFSET 10);
DELETE FROM charges WHERE replace(job_id, 'job_', 'evt_') NOT IN (SELECT event_id FROM jobrelay_inbox);
"""


@pytest.fixture
def new_database(cluster):
    """Makes a database of the subscriber's own, and gives its URL and a connection."""
    with ExitStack() as cleanup:

        def make():
            name = f"subscriber_{secrets.token_hex(5)}"
            url = cluster.create_database(name)
            cleanup.callback(cluster.drop_database, name)
            return url, cleanup.enter_context(psycopg.connect(url, autocommit=True))

        cluster.ensure_running()
        yield make


class Billing:
    """`examples/billing.py`, as a process with a database of its own."""

    def __init__(self, relay, new_database, *arguments, **variables):
        url, self.database = new_database()
        self.database.execute(SLOW_CHARGES)
        self.log = relay.folder / f"{arguments[0]}.log"
        self.log.touch()
        command = ["python", ROOT / "examples/billing.py", *arguments]
        variables = clean_environment() | relay.variables | variables | {"DATABASE_URL": url}
        self._launch = lambda: Fork(command, variables, relay.folder, self.log, self.log)

    def __enter__(self):
        self.process = self._launch()
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        print(self.log.read_text()[-2000:])

    def count(self, word):
        return self.log.read_text().split().count(word)

    def charges(self):
        return Counter(self.database.execute("SELECT tenant, customer, amount, currency FROM charges").fetchall())

    async def kill_at_work(self, dice):
        charged = self.charges().total()
        await eventually(lambda: self.charges().total() > charged, 90)
        await asyncio.sleep(dice.uniform(0, 0.1))
        assert self.process.poll() is None
        self.process.kill()
        await asyncio.to_thread(self.process.wait)
        self.process = await asyncio.to_thread(self._launch)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("kills", [5, pytest.param(50, marks=pytest.mark.long)])
async def test_billing_charges_each_job_once_through_kills_and_a_lost_day(idle_relay, new_database, kills):
    relay, port, dice = idle_relay, free_port(), random.Random(kills)
    settings = GUIDE["a-standing-endpoint"].replace("https://billing.example.com", f"http://127.0.0.1:{port}")
    relay.use_file(f'{settings}[providers.replicate]\nprices = {{ "{MODEL}" = {{ per_job = {PRICE} }} }}')
    relay.configure({"callbacks.private_hosts": "127.0.0.1", "timing.callback_retry_first_seconds": 0.1})
    await relay.call_as("acme", "operator")
    await relay.start()
    secret = (await relay.client.send(calls.callback_secret())).secret

    async def order(number):
        """A third of the jobs are made at the provider, and then adopted."""
        user = f"user-{number % 4}"
        job_input = {"prompt": f"{number} for {user}", "sim": {"shape": "text"}}
        request = {"model": MODEL, "input": job_input}
        if number % 3 == 0:
            request = {"provider_job_id": await relay.foreign_prediction(input=job_input)}
        await relay.client.send(calls.create({"provider": "replicate", "user": user, **request}, f"order-{number}"))

    def owed():
        bills = (relay.sim.jobs[it] for it, _ in relay.sim.bills)
        return Counter(("acme", job.input["prompt"].split()[-1], PRICE, "USD") for job in bills)

    async def is_at_rest():
        return not await relay.sql("SELECT FROM tasks WHERE kind <> 'sweep'")

    with (
        Billing(relay, new_database, "kafka", "only", f"{relay.name}.completions") as by_kafka,
        Billing(relay, new_database, "callbacks", port, CALLBACK_SECRET=secret) as by_callbacks,
    ):
        for start in range(0, 8 * kills, 8):
            orders = map(order, range(start, start + 8))
            await asyncio.gather(by_kafka.kill_at_work(dice), by_callbacks.kill_at_work(dice), *orders)
        await eventually(is_at_rest, 300)
        await eventually(lambda: by_kafka.charges().total() >= 8 * kills, 120)
        assert owed().total() == 8 * kills and by_kafka.charges() == by_callbacks.charges() == owed()
        assert by_kafka.count("repeated") + by_callbacks.count("repeated") > 0

        by_callbacks.database.execute(GO_BACK_TO_TEN_CHARGES)
        repeats = by_callbacks.count("repeated")
        for line in GUIDE["send-callbacks-again"].splitlines():
            assert by_callbacks.charges().total() == 10
            assert (await relay.command(*line.split()[1:])).stdout.endswith(f": {8 * kills}\n")
        await eventually(is_at_rest, 300)
        assert by_callbacks.charges() == by_kafka.charges() == owed()
        assert by_callbacks.count("repeated") >= repeats + 10
        for billing in (by_kafka, by_callbacks):
            assert billing.database.execute("SELECT count(DISTINCT job_id) FROM charges").fetchone() == (8 * kills,)


async def test_the_guides_handler_takes_one_credit_for_a_callback_that_comes_twice(idle_relay, new_database):
    relay, (_, database) = idle_relay, new_database()
    database.execute("CREATE TABLE credit AS SELECT 'ann' AS customer, 10 AS jobs_left")

    async def handle(request):
        given = {"secret": secret, "request": SimpleNamespace(headers=request.headers, body=await request.read())}
        exec(GUIDE["check-a-callback"] + GUIDE["handle-each-event-once"], given | {"database": database})
        answered.append(True)
        return web.Response()

    relay.configure({"callbacks.private_hosts": "127.0.0.1"})
    await relay.start()
    secret, answered = (await relay.client.send(calls.callback_secret())).secret, []
    async with Endpoint(handle) as endpoint:
        job = await relay.run(user="ann", callback_url=endpoint.url)
        await eventually(lambda: answered)
        await relay.client.send(calls.steer(job.job_id, "resend-callback"))
        await eventually(lambda: len(answered) >= 2)
    assert database.execute("SELECT jobs_left FROM credit").fetchall() == [(9,)]


@pytest.mark.parametrize("first_commits", [True, False])
async def test_a_second_claim_waits_to_learn_whether_the_first_commits(new_database, first_commits):
    (url, first), inbox, event = new_database(), Inbox("billing"), SimpleNamespace(id="evt_1")
    first.execute(CREATE_TABLE)
    with pytest.raises(psycopg.errors.NoActiveSqlTransaction):
        inbox.claim(first, event)
    async with await psycopg.AsyncConnection.connect(url) as second:
        blockers = f"SELECT pg_blocking_pids({second.info.backend_pid})"
        with first.transaction(force_rollback=not first_commits):
            assert inbox.claim(first, event)
            assert await Inbox("email").aclaim(second, event)
            claim = asyncio.create_task(inbox.aclaim(second, event))
            await eventually(lambda: first.execute(blockers).fetchone()[0])
        assert await claim is not first_commits
