"""One jobrelay installation on shared servers: its own database, topics, store and simulated provider."""

import asyncio
import itertools
import os
import secrets
from contextlib import AsyncExitStack, asynccontextmanager
from functools import cached_property

import httpx
import orjson
import psycopg
from confluent_kafka.admin import AdminClient

from jobrelay.client import AsyncClient, calls
from jobrelay.kafka.reader import read_topics
from jobrelay.kafka.topics import topic
from jobrelay.ledger.database import Database
from jobrelay.ledger.keys import create_key
from jobrelay.ledger.migrate import migrate
from jobrelay.ledger.signals import task_topic
from jobrelay.local.ports import free_port
from jobrelay.operations.setup import open_database, prepare_servers
from jobrelay.server.roles import ROLES
from jobrelay.settings.loading import load_settings
from jobrelay.sim import audit
from jobrelay.sim.faults import Faults
from jobrelay.sim.replicate import ReplicateSim
from jobrelay.sim.traffic import later_jobs
from jobrelay.storage.open import open_store
from tests.support import forks
from tests.support.nodes import JOBRELAY, InlineNode, SpawnedNode, clean_environment
from tests.support.waiting import each_at_once, eventually

MODEL = "acme/painter"
SECRET_KEY = "a key for tests, and for nothing else"
QUICK = {
    "kafka.partitions": 2,
    "kafka.session_timeout_seconds": 3,
    "timing.poll_first_seconds": 0.1,
    "timing.proof_grace_seconds": 1,
    "timing.missing_grace_seconds": 2,
    "providers.replicate.creates_per_second": 5000,
    "providers.replicate.reads_per_second": 5000,
}
# Only a real process can be killed, so only its leases are short. A short one may also lapse on a busy machine.
MORTAL = {"JOBRELAY_TIMING__LEASE_SECONDS": "3"}
# A job's `deadline_seconds` for `reach_deadline`. It does not pass by itself, and comes before the longest poll wait.
DISTANT = 90


def without(*roles):
    return [role for role in ROLES if role not in roles]


class Cluster:
    def __init__(self, servers):
        self.kafka, self.postgres = servers.kafka, servers.postgres

    def ensure_running(self):
        for server in (self.kafka, self.postgres):
            if not server.running:
                server.start()

    def _execute(self, *statements):
        with psycopg.connect(self.postgres.url, autocommit=True) as connection:
            for statement in statements:
                connection.execute(statement)

    def set_fsync(self, value):
        """With it off, a killed server still loses nothing. Only a crash of the machine would."""
        self._execute(f"ALTER SYSTEM SET fsync = {value}", "SELECT pg_reload_conf()")

    def create_database(self, name, template="template1"):
        self._execute(f"CREATE DATABASE {name} TEMPLATE {template} STRATEGY FILE_COPY")
        return f"{self.postgres.url.rpartition('/')[0]}/{name}"

    def create_ledger(self, name):
        """A database that has the ledger's tables, copied from one that was migrated once."""
        return self.create_database(name, self._migrated_template)

    @cached_property
    def _migrated_template(self):
        name = f"migrated_{secrets.token_hex(5)}"
        variables = {
            "JOBRELAY_DATABASE__URL": self.create_database(name),
            "JOBRELAY_KAFKA__BOOTSTRAP_SERVERS": self.kafka.bootstrap_servers,
            "JOBRELAY_STORAGE__URL": "file:///unused",
            "JOBRELAY_SECRET_KEY": SECRET_KEY,
        }
        asyncio.run(migrate(Database(load_settings(None, variables))))
        return name

    def drop_database(self, name):
        if self.postgres.running:
            self._execute(f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")


class Relay:
    def __init__(self, cluster, folder, tuning=QUICK, run_seconds=0.02, seed=0):
        self.cluster, self.folder = cluster, folder
        self.name = f"t{secrets.token_hex(5)}"
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.sim = ReplicateSim(Faults(), seed, run_seconds=run_seconds)
        self.variables = {}
        self.nodes = []
        self._s3 = None
        self._tuning = tuning
        self._numbers = itertools.count()
        self._cleanup = AsyncExitStack()

    async def __aenter__(self):
        await self._cleanup.enter_async_context(self.sim)
        self.database_url = await asyncio.to_thread(self.cluster.create_ledger, self.name)
        self.configure(
            {
                "public_url": self.url,
                "server.url": self.url,
                "secret_key": SECRET_KEY,
                "database.url": self.database_url,
                "kafka.bootstrap_servers": self.cluster.kafka.bootstrap_servers,
                "kafka.topic_prefix": self.name,
                "storage.url": (self.folder / "store").as_uri(),
                **self.account("replicate", self.sim),
                **self._tuning,
            }
        )
        await prepare_servers(self.settings)
        await self.call_as("default", "operator")
        return self

    async def __aexit__(self, *exception):
        # Calls that a fault holds would make each process wait out its drain.
        self.sim.faults.update({"stalled_file": 0, "hanging_cancel": 0})
        try:
            await asyncio.gather(*(node.stop() for node in self.nodes))
        finally:
            await self._cleanup.aclose()
        await asyncio.to_thread(self.cluster.drop_database, self.name)
        if self.cluster.kafka.running:
            await asyncio.to_thread(self._delete_topics)

    def _delete_topics(self):
        admin = AdminClient({"bootstrap.servers": self.cluster.kafka.bootstrap_servers})
        if ours := [name for name in admin.list_topics(timeout=30).topics if name.startswith(self.name)]:
            for deletion in admin.delete_topics(ours).values():
                deletion.result()

    # Settings

    @staticmethod
    def account(name, sim):
        fields = {"kind": "replicate", "asset_hosts": "127.0.0.1"}
        fields |= {field: getattr(sim, field) for field in ("api_key", "webhook_secret", "base_url")}
        return {f"providers.{name}.{field}": value for field, value in fields.items()}

    def configure(self, values):
        """Takes effect in processes that start afterwards. None unsets."""
        for name, value in values.items():
            self.variables[f"JOBRELAY_{name.upper().replace('.', '__')}"] = "" if value is None else str(value)

    def use_file(self, text):
        """Settings that variables cannot give, such as routes. Variables still win."""
        (self.folder / "settings.toml").write_text(text)
        self.variables["JOBRELAY_CONFIG"] = str(self.folder / "settings.toml")

    async def add_account(self, name, sim, **fields):
        """Start another simulator, and set its account up."""
        await self._cleanup.enter_async_context(sim)
        fields = {"creates_per_second": 5000, "reads_per_second": 5000, **sim.account(), **fields}
        joined = {field: ",".join(value) if isinstance(value, list) else value for field, value in fields.items()}
        self.configure({f"providers.{name}.{field}": value for field, value in joined.items()})
        return sim

    @property
    def settings(self):
        return load_settings(None, self.variables)

    async def use_s3(self, server):
        self._s3 = server
        self.configure({f"storage.{name}": value for name, value in server.settings(self.name).items()})
        await self.store().prepare()

    # Processes. The first one takes the public port.

    def _port_for(self, port):
        return (0 if self.nodes else self.port) if port is None else port

    async def start(self, roles=ROLES, port=None):
        self.nodes.append(await InlineNode().start(self.settings, roles, self._port_for(port)))
        return self.nodes[-1]

    async def spawn(self, roles=ROLES, port=None, **options):
        log = self.folder / f"node-{next(self._numbers)}.log"
        node = SpawnedNode(MORTAL | self.variables, roles, self._port_for(port), log, **options)
        self.nodes.append(node)
        return await node.start()

    async def stop_all(self):
        nodes, self.nodes = self.nodes, []
        await asyncio.gather(*(node.stop() for node in nodes))

    async def restart(self, values=None):
        await self.stop_all()
        self.configure(values or {})
        await self.start()

    async def command(self, *arguments, expect=0):
        access = {"JOBRELAY_URL": self.url, "JOBRELAY_API_KEY": self.api_key}
        variables = clean_environment() | self.variables | access
        done = await asyncio.to_thread(forks.run, [*JOBRELAY, *arguments], variables, self.folder)
        assert expect in (None, done.returncode) and "Traceback" not in done.stderr, done.stdout + done.stderr
        return done

    # Callers

    async def call_as(self, tenant, role):
        self.api_key = await self.new_key(tenant, role)
        self.client = self.client_with(self.api_key)
        self.http = self.http_with(self.api_key)

    async def new_key(self, tenant, role="tenant"):
        async with open_database(self.settings) as database:
            return (await create_key(database, tenant, role))[1]

    def client_with(self, key, url=None):
        client = AsyncClient(url or self.url, key)
        self._cleanup.push_async_callback(client.close)
        return client

    def http_with(self, key=None):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        http = httpx.AsyncClient(base_url=self.url, headers=headers, timeout=60, verify=False)
        self._cleanup.push_async_callback(http.aclose)
        return http

    async def submit(self, script=None, *, client=None, provider="replicate", **options):
        """A job with an input and a key of its own. `script` steers the simulator."""
        number = next(self._numbers)
        options.setdefault("key", f"key-{number}")
        job_input = {"prompt": f"picture {number}", "sim": script or {}}
        return await (client or self.client).submit(provider, MODEL, job_input, **options)

    async def ended(self, job, seconds=60):
        return await self.client.wait(job.job_id, seconds)

    async def run(self, script=None, **options):
        return await self.ended(await self.submit(script, **options))

    async def submit_many(self, count, script=None, **options):
        return await each_at_once(lambda _: self.submit(script, **options), range(count), 50)

    async def all_ended(self, jobs, seconds=120):
        return await each_at_once(lambda job: self.ended(job, seconds), jobs, 20)

    async def when(self, job, condition, seconds=30):
        """The job, once `condition` holds for it."""

        async def satisfying():
            now = await self.client.get(job.job_id)
            return now if condition(now) else None

        return await eventually(satisfying, seconds)

    async def held(self, script=None, **options):
        """A job that runs at the provider until `sim.finish`."""
        job = await self.submit({"hold": True, **(script or {})}, **options)
        return await self.when(job, lambda now: now.state == "running")

    async def timeline(self, job):
        return await self.client.send(calls.timeline(job.job_id))

    async def states(self, job):
        return [(event.state, event.source) for event in (await self.timeline(job)).events if event.state]

    async def reviews(self, **filters):
        return [review async for review in self.client.each(calls.reviews(**filters))]

    async def review(self, reason, seconds=30):
        async def matching():
            return next((review for review in await self.reviews() if review.reason == reason), None)

        return await eventually(matching, seconds)

    async def resolve(self, review, action, provider_job_id=None):
        return await self.client.send(calls.resolve(review.review_id, action, "a test decided", provider_job_id))

    def later_jobs(self):
        return later_jobs(self.client, "replicate", MODEL)

    async def foreign_prediction(self, script=None, **fields):
        """A prediction that another application of the same account makes."""
        body = {"input": {"prompt": f"foreign {next(self._numbers)}", "sim": script or {}}, **fields}
        response = await self.http_with(self.sim.api_key).post(
            f"{self.sim.base_url}/models/{MODEL}/predictions", json=body
        )
        return response.json()["id"]

    async def post_webhook(self, body, path="/webhooks/replicate", headers=None):
        body = body if isinstance(body, bytes) else orjson.dumps(body)
        signed = self.sim.webhook_headers(body) if headers is None else headers
        return await self.http.post(path, content=body, headers={**signed, "Authorization": ""})

    # Time

    async def reach_deadline(self, job):
        """Move the job's deadline to now, and the tasks that wait for it by as much."""
        its = f"job_id = '{job.job_id}'"
        await self.sql(f"""
            SELECT FROM jobs WHERE {its} FOR NO KEY UPDATE;
            UPDATE tasks SET due_at = due_at - (SELECT deadline_at - now() FROM jobs WHERE {its})
            WHERE {its} AND kind IN ('deadline', 'poll') AND lease_id IS NULL;
            UPDATE jobs SET deadline_at = now() WHERE {its}
        """)
        for node in self.nodes:
            for kind in ("deadline", "poll"):
                node.process.ledger.signals.emit(task_topic(kind, job.provider))

    async def end_leases(self):
        """Call it between the end of a worker and the start of its successor."""
        await self.sql("UPDATE tasks SET due_at = now() WHERE lease_id IS NOT NULL")

    # Evidence

    async def published(self):
        """Wait until Kafka has every event so far, and the ledger knows that."""
        await eventually(lambda: self.sql("SELECT WHERE NOT EXISTS (SELECT FROM outbox)"))

    async def records(self, stream):
        kafka = self.settings.kafka
        return await asyncio.to_thread(lambda: list(read_topics(kafka, [topic(kafka, stream)])))

    async def events(self, stream="completions"):
        return [orjson.loads(record.value()) for record in await self.records(stream)]

    async def completions(self, at_least=1):
        async def enough():
            events = await self.events()
            return events if len(events) >= at_least else None

        return await eventually(enough)

    async def sql(self, query, *values):
        async with await psycopg.AsyncConnection.connect(self.database_url, autocommit=True) as connection:
            cursor = await connection.execute(query, values or None)
            return await cursor.fetchall() if cursor.description is not None else None

    @asynccontextmanager
    async def holding_locks(self, query):
        async with await psycopg.AsyncConnection.connect(self.database_url) as connection:
            await connection.execute(query)
            yield

    async def unfinished(self):
        """What puts have begun in the store and not finished."""
        if self._s3 is None:
            return os.listdir(self.folder / "store" / ".unfinished")
        return (await asyncio.to_thread(self._s3.client()._list_multipart_uploads, self.name)).uploads

    async def nothing_unfinished(self):
        return not await self.unfinished()

    def store(self):
        store = open_store(self.settings.storage)
        self._cleanup.push_async_callback(store.close)
        return store

    async def objects(self, prefix="assets/"):
        return sorted([key async for key in self.store().keys(prefix)])

    def calls(self, kind):
        return [call for call in self.sim.calls if call[1] == kind]

    async def breaches(self, ended_jobs, **options):
        findings = await audit.from_outside(self.sim, self.settings.kafka, self.store(), ended_jobs, **options)
        return {finding.promise[:2]: finding.breaches[:10] for finding in findings if finding.breaches}

    async def assert_promises(self, jobs):
        """`jobs` is every job of this installation."""
        jobs = await self.all_ended(jobs)
        assert await self.breaches(jobs) == {}
        return jobs
