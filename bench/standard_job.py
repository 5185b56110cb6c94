"""The standard job: one submit, one create, three signed webhooks, one 64 KiB file, one completion read."""

import asyncio
import itertools
import tempfile
import threading
import time
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiohttp
import orjson
import psutil
from confluent_kafka import OFFSET_BEGINNING, TopicPartition

from jobrelay.cli.roles import ROLES
from jobrelay.kafka.clients import open_reader
from tests.support.relay import MODEL, Relay

# Every setting is at its default but the account's rates.
RATES = {"providers.replicate.creates_per_second": 100_000, "providers.replicate.reads_per_second": 100_000}
RUN_SECONDS = 0.2
FRONT = ["api", "receiver", "submitter"]
LAYOUTS = {1: [ROLES], 2: [FRONT, [role for role in ROLES if role not in FRONT]]}
# In memory where there is such a folder, so that the disk does not decide.
MEMORY = "/dev/shm" if Path("/dev/shm").is_dir() else None


@asynccontextmanager
async def installation(cluster):
    with tempfile.TemporaryDirectory(prefix="jobrelay-bench-", dir=MEMORY) as folder:
        async with Relay(cluster, Path(folder), tuning=RATES, run_seconds=RUN_SECONDS) as relay:
            yield relay


def cpu_seconds(pid):
    parent = psutil.Process(pid)
    total = sum(parent.cpu_times()[:4])
    for child in parent.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total += sum(child.cpu_times()[:2])
    return total


class Load:
    """Submits jobs, and learns of their ends as a subscriber does."""

    def __init__(self, relay):
        self.relay = relay
        self.read_at = {}  # Provider job id to the time that its completion was read.
        self._numbers = itertools.count()
        self._waiting = {}
        self._events = 0
        self._closing = False

    async def __aenter__(self):
        self.relay.sim.faults.repeat_terminal_webhook = True
        headers = {"Authorization": f"Bearer {self.relay.api_key}", "Content-Type": "application/json"}
        self._session = aiohttp.ClientSession(headers=headers, connector=aiohttp.TCPConnector(limit=256))
        self._reader = threading.Thread(target=self._read, args=[asyncio.get_running_loop()])
        self._reader.start()
        return self

    async def __aexit__(self, *exception):
        self._closing = True
        await asyncio.to_thread(self._reader.join)
        await self._session.close()

    async def one_job(self):
        key = f"job-{next(self._numbers)}"
        self._waiting[key] = ended = asyncio.get_running_loop().create_future()
        body = orjson.dumps({"provider": "replicate", "model": MODEL, "input": {"prompt": key}})
        async with self._session.post(
            f"{self.relay.url}/v1/jobs", data=body, headers={"Idempotency-Key": key}
        ) as reply:
            await reply.read()
            reply.raise_for_status()
        return await ended

    async def closed_loop(self, count, in_flight):
        turns = iter(range(count))

        async def caller():
            for _ in turns:
                await self.one_job()

        await asyncio.gather(*(caller() for _ in range(in_flight)))

    async def check(self):
        """A figure counts only if each job was billed, stored and announced once."""
        submitted = next(self._numbers)
        found = (len(self.relay.sim.bills), self._events, len(await self.relay.objects()))
        if found != (submitted,) * 3:
            raise RuntimeError(f"{submitted} jobs gave {found} bills, completions and objects")

    def _read(self, loop):
        kafka = self.relay.settings.kafka
        reader = open_reader(kafka)
        name = f"{kafka.topic_prefix}.completions"
        reader.assign([TopicPartition(name, partition, OFFSET_BEGINNING) for partition in range(kafka.partitions)])
        while not self._closing:
            if (first := reader.poll(0.2)) is not None:
                values = [message.value() for message in (first, *reader.consume(1000, 0)) if not message.error()]
                if values:
                    loop.call_soon_threadsafe(self._note, values, time.time())
        reader.close()

    def _note(self, values, now):
        for value in values:
            job = orjson.loads(value)["data"]
            self._events += 1
            self.read_at[job["provider_job_id"]] = now
            self._waiting.pop(job["request_key"]).set_result(job["provider_job_id"])
