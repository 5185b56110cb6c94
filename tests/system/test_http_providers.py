import asyncio
import re
from datetime import UTC, datetime
from pathlib import Path

import pytest
from aiohttp import web

from jobrelay.client import calls
from jobrelay.sim.bfl import BflSim
from jobrelay.sim.runway import RunwaySim
from tests.support.endpoint import Endpoint
from tests.support.values import image
from tests.support.waiting import eventually

GUIDE = (Path(__file__).parents[2] / "docs" / "http-providers.md").read_text()


class Acme:
    """The provider of the guide's first example. It honours an idempotency key, and drops each key's first reply."""

    def __init__(self):
        self.jobs = {}
        self.drops_replies = False
        self.lost, self.gateway_gives_up = [], asyncio.Event()

    async def __call__(self, request):
        if request.path == "/file":
            return web.Response(body=image("PNG"))
        assert request.headers["X-Api-Key"] == "acme-key"
        if request.path.endswith("/lost"):
            self.lost.append(request.headers["Idempotency-Key"])
            await self.gateway_gives_up.wait()
            return web.Response(status=504)
        if request.method == "POST":
            key = request.headers.get("Idempotency-Key", len(self.jobs))
            is_new, job = key not in self.jobs, self.jobs.setdefault(key, {"task_id": 7000 + len(self.jobs)})
            if is_new and self.drops_replies:
                request.transport.close()
            return web.json_response(job)
        result = {"video": str(request.url.with_path("/file")), "page": "https://acme.example/about"}
        return web.json_response({"task_id": int(request.path.rpartition("/")[2]), "state": "DONE", "result": result})


async def test_the_guides_provider_runs_from_under_25_lines_and_an_idempotent_create_is_repeated(idle_relay):
    relay, acme = idle_relay, Acme()
    settings = re.search(r"```toml\n(.*?)```", GUIDE, re.DOTALL)[1]
    assert len(settings.splitlines()) < 25
    async with Endpoint(acme) as endpoint:
        relay.use_file(settings)
        given = {"base_url": f"{endpoint.url}/v1", "api_key": "acme-key", "asset_hosts": "127.0.0.1"}
        given["create.idempotency_header"] = "Idempotency-Key"
        relay.configure({f"providers.acme.{name}": value for name, value in given.items()})
        await relay.start()

        job = await relay.ended(await relay.client.submit("acme", "film/v2", {"seed": 2**70}, key="plain"))
        assert job.output == {"video": job.output_assets[0].url, "page": "https://acme.example/about"}
        assert (endpoint.requests[0][0], endpoint.requests[0][2]) == ("/v1/models/film/v2", b'{"seed":%d}' % 2**70)
        assert not any("X-Api-Key" in headers for path, headers, _ in endpoint.requests if path == "/file")

        acme.drops_replies = True
        job = await relay.ended(await relay.client.submit("acme", "film/v2", {}, key="lost reply"))
        assert (job.state, job.provider_job_id, len(acme.jobs)) == ("completed", "7001", 2)

        async def lost_on_its_way(key, **options):
            job = await relay.client.submit("acme", "film/lost", {}, key=key, **options)
            await eventually(lambda: f"{job.job_id}-1" in acme.lost)
            return job

        outdated, canceled, late = await asyncio.gather(
            lost_on_its_way(None, source={"id": "doc", "version": 1}),
            lost_on_its_way("canceled"),
            lost_on_its_way("late", deadline_seconds=3600),
        )
        await relay.client.submit("acme", "film/v2", {}, source={"id": "doc", "version": 2})
        await relay.client.cancel(canceled.job_id)
        await relay.sql("UPDATE jobs SET deadline_at = now() WHERE job_id = %s", late.job_id)
        acme.gateway_gives_up.set()

        await relay.when(outdated, lambda it: it.waiting.on == "review")
        assert [job.state for job in await relay.all_ended([canceled, late])] == ["canceled", "failed"]
        assert (outdated.job_id, "no_proof") in [(it.job_id, it.reason) for it in await relay.reviews()]
        assert len(acme.lost) == 3, "a create that nobody wants was repeated"

        # This repeat is wanted when it begins to wait for a token, and no longer when it gets one.
        acme.gateway_gives_up.clear()
        waiting = await lost_on_its_way("waiting")
        await relay.client.send(calls.steer_provider("acme", "pause"))
        acme.gateway_gives_up.set()
        lookup = "SELECT FROM tasks t JOIN operations o USING (job_id) WHERE job_id = %s AND t.kind = 'lookup'"
        await eventually(lambda: relay.sql(f"{lookup} AND lease_id > '' AND doubt > ''", waiting.job_id))
        await asyncio.sleep(0.5)  # Time for the lookup to reach its wait.
        await relay.client.cancel(waiting.job_id)
        await relay.client.send(calls.steer_provider("acme", "resume"))

        async def is_search_over():
            return not await relay.sql(lookup, waiting.job_id)

        await eventually(is_search_over)
        await relay.stop_all()
        assert len(acme.lost) == 4, "a create was repeated after its cancel"


async def test_the_presets_traps(idle_relay):
    relay = idle_relay
    bfl, runway = await relay.add_account("bfl", BflSim()), await relay.add_account("runway", RunwaySim())
    runway.faults.canceled_is_gone = True
    bfl.faults.read_delay_seconds = 0.2
    relay.configure({"timing.proof_grace_seconds": 5, "timing.poll_interval_seconds_max": 0.3})
    relay.configure({"timing.missing_grace_seconds": None})
    await relay.start()

    async def start(name, sim, state=None, **script):
        job = await relay.client.submit(name, sim.model, sim.job_input(script), key=f"{name} {script}")
        return await relay.when(job, lambda now: now.state == state) if state else job

    async def error_within_a_503():
        assert (await relay.ended(await start("bfl", bfl, status="failed"))).provider_status == "Error"

    async def no_cancel():
        job = await start("bfl", bfl, "running", hold=True)
        await relay.client.cancel(job.job_id)
        await bfl.finish(job.provider_job_id)
        assert len((await relay.ended(job)).output_assets) == 1

    async def cancel_while_queued():
        job = await start("runway", runway, "queued", hold="starting")
        await relay.client.cancel(job.job_id)
        assert (await relay.ended(job)).state == "canceled"

    async def no_delete_while_running():
        job = await start("runway", runway, "running", hold=True)
        await relay.client.cancel(job.job_id)

        async def refused():
            return any("destroy its result" in event.detail for event in (await relay.timeline(job)).events)

        await eventually(refused)
        await runway.finish(job.provider_job_id)
        assert (await relay.ended(job)).state == "completed" and runway.jobs[job.provider_job_id].cancels == 0

    await asyncio.gather(error_within_a_503(), no_cancel(), cancel_while_queued(), no_delete_while_running())

    # A few 404s end no job. Only `timing.missing_grace_seconds` of them do.
    job = await start("bfl", bfl, "running", hold=True, files=1)
    reads = bfl.jobs[job.provider_job_id].reads
    bfl.faults.fail_next = {"read": [404, 404]}
    await eventually(lambda: bfl.jobs[job.provider_job_id].reads > reads + 3 and not bfl.faults.fail_next["read"])
    assert (await relay.client.get(job.job_id)).state == "running"
    await relay.restart({"timing.missing_grace_seconds": 0.5})
    bfl.faults.fail_next = {"read": [404] * 1000}
    assert (await relay.ended(job)).error.code == "output_expired"


@pytest.mark.parametrize("is_complete", [True, False])
async def test_only_a_list_that_is_declared_complete_proves_a_create_absent(idle_relay, is_complete):
    relay, tasks, statuses, lists = idle_relay, [], [503], []

    async def acme(request):
        if request.method == "POST":
            if statuses:
                return web.Response(status=statuses.pop())
            made = {"id": f"t{len(tasks)}", "ref": (await request.json())["ref"], "at": datetime.now(UTC).isoformat()}
            tasks.insert(0, made)
            return web.json_response(made)
        if request.path == "/tasks":
            lists.append(len(tasks))
            return web.json_response({"tasks": tasks})
        return web.json_response({"id": request.path.rpartition("/")[2], "status": "done", "output": "text"})

    async with Endpoint(acme) as endpoint:
        relay.use_file(f"""
            [providers.acme]
            kind = "http"
            base_url = "{endpoint.url}"
            create = {{ call = "POST /tasks", extra = {{ ref = "{{reference}}" }} }}
            status = "GET /tasks/{{id}}"
            states = {{ completed = "done", failed = "error" }}
            find = {{ call = "GET /tasks", items = "$.tasks[*]", reference = "$.ref", created_at = "$.at" }}""")
        relay.configure({"providers.acme.find.is_complete": is_complete})
        await relay.start()
        job = await relay.client.submit("acme", "any", {}, key="lost")
        await relay.review("no_proof")
        await relay.ended(await relay.client.submit("acme", "any", {}, key="later"))
        if is_complete:
            assert ((await relay.ended(job)).attempt, len(tasks)) == (2, 2)
        else:
            await eventually(lambda: lists.count(1) >= 2)
            assert ((await relay.client.get(job.job_id)).waiting.on, len(tasks)) == ("review", 1)
