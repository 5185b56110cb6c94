"""An installation of 0.1.0 is upgraded, taken back and upgraded again, while jobs keep coming."""

import asyncio
import itertools
import subprocess
from contextlib import asynccontextmanager, suppress

import httpx
import orjson
import pytest

from jobrelay.client import calls
from tests.support.nodes import clean_environment
from tests.support.relay import MODEL
from tests.support.release import released_command
from tests.support.waiting import each_at_once, eventually

CALLERS = 4
JOBS_PER_PHASE = 40


class Traffic:
    """Callers behind a load balancer. Each repeats its request, at the next process, until it is answered."""

    def __init__(self, relay):
        self._relay, self._http = relay, relay.http_with(relay.api_key)
        self._numbers, self._turns = itertools.count(), itertools.count()
        self.job_ids = {}

    async def submit(self, number):
        request = {"provider": "replicate", "model": MODEL, "input": {"n": number, "sim": {"file_bytes": 2000}}}

        async def answered():
            nodes = [node for node in self._relay.nodes if node.child and node.running]
            url = f"{nodes[next(self._turns) % len(nodes)].url}/v1/jobs"
            with suppress(httpx.TransportError):
                answer = await self._http.post(url, json=request, headers={"Idempotency-Key": f"traffic {number}"})
                assert answer.status_code in (200, 201, 503), answer.text
                return answer.json().get("job_id")

        return await eventually(answered, 60)

    @asynccontextmanager
    async def flowing(self):
        stop = asyncio.Event()

        async def call():
            while not stop.is_set():
                number = next(self._numbers)
                self.job_ids[number] = await self.submit(number)
                await asyncio.sleep(0.2)

        async with asyncio.TaskGroup() as callers:
            for _ in range(CALLERS):
                callers.create_task(call())
            yield
            stop.set()

    async def goes_on(self):
        """More jobs are accepted, and the last of them is announced."""
        wanted = len(self.job_ids) + JOBS_PER_PHASE
        await eventually(lambda: len(self.job_ids) >= wanted, 120)
        job_id = self.job_ids[max(self.job_ids)]

        async def announced():
            return job_id in [event["subject"] for event in await self._relay.events()]

        await eventually(announced, 120)


@pytest.mark.long
@pytest.mark.timeout(900)
async def test_an_upgrade_under_traffic_loses_and_doubles_nothing(idle_relay):
    relay = idle_relay
    old_command = released_command(relay.folder / "release")

    async def released(*arguments):
        options = {"env": clean_environment() | relay.variables, "capture_output": True, "text": True}
        return await asyncio.to_thread(subprocess.run, [*old_command, *arguments], **options)

    async def replace(node, **options):
        assert await node.terminate() == 0 and "Traceback" not in node.log.read_text()
        successor = await relay.spawn(port=node.port, **options)
        await traffic.goes_on()
        return successor

    await relay.sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    relay.configure({"timing.missing_grace_seconds": None, "timing.poll_first_with_webhooks_seconds": 1})
    relay.configure({"timing.lease_seconds": None})
    assert (await released("migrate")).returncode == 0
    relay.api_key = (await released("keys", "create", "--tenant", "default", "--operator")).stdout.strip()
    relay.client = relay.client_with(relay.api_key)
    first, second = await relay.spawn(command=old_command), await relay.spawn(command=old_command)
    held, traffic = [await relay.held() for _ in range(3)], Traffic(relay)

    async with traffic.flowing():
        await traffic.goes_on()
        # A backup holds the migration up halfway, so 0.1.0 also runs on tables that are only partly new.
        async with relay.holding_locks("LOCK TABLE reviews IN ACCESS SHARE MODE"):
            migrating = asyncio.create_task(relay.command("migrate"))
            await eventually(lambda: relay.sql("SELECT 1 FROM pg_indexes WHERE indexname = 'forwards_by_age'"), 120)
            await traffic.goes_on()
            assert not migrating.done()
        await migrating
        second = await replace(second, command=old_command)
        second = await replace(second)
        first = await replace(first)
        held.append(await relay.held())
        first = await replace(first, command=old_command)
        second = await replace(second, command=old_command)
        await relay.sim.finish(held[-1].provider_job_id)
        first = await replace(first)
        second = await replace(second)
    await relay.sim.finish()

    assert await each_at_once(traffic.submit, traffic.job_ids, 10) == list(traffic.job_ids.values())
    jobs = await relay.assert_promises([job async for job in relay.client.each(calls.jobs())])
    assert {job.job_id for job in jobs} == {*traffic.job_ids.values(), *(job.job_id for job in held)}
    assert {job.state for job in jobs} == {"completed"} and len(relay.sim.bills) == len(jobs)
    assert orjson.loads((await relay.command("audit", "--deep", "--json")).stdout)["summary"]["jobs"] == len(jobs)

    # The way back closes with the first reduced job, whose key 0.1.0 would pay for again.
    await relay.client.send(calls.erase_job(held[0].job_id))
    await relay.stop_all()
    await relay.sql("DELETE FROM tasks WHERE kind = 'sweep'")
    await relay.sql("UPDATE jobs SET finished_at = now() - interval '9 days' WHERE erased_at IS NOT NULL")
    await relay.restart({"retention.history_days": 7})
    await eventually(lambda: relay.sql("SELECT 1 FROM reduced_jobs"), 60)
    relay.configure({"retention.history_days": None})
    assert "newer than this release" in (await released("serve", "--port", "0")).stderr
