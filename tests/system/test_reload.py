"""Settings change under running processes, and no job notices."""

import asyncio
import signal

import pytest
from aiohttp import web

from jobrelay.ledger.signals import task_topic
from jobrelay.server.reloading import Reload
from jobrelay.sim.replicate import ReplicateSim
from tests.deployment.test_workers import two_workers, workers_of
from tests.support.endpoint import Endpoint
from tests.support.metrics import scrape
from tests.support.relay import MODEL
from tests.support.values import image
from tests.support.waiting import eventually

ROUTE = """
[routes.paint]
targets = [{{ provider = "replicate", model = "acme/a", weight = {} }}, {{ provider = "{}", model = "acme/b" }}]
[providers.replicate]
prices = {{ "*" = {{ per_job = {} }} }}
"""


def reload(relay, values=None):
    relay.configure(values or {})
    for node in relay.nodes:
        node.process.reload(Reload(relay.settings))


async def test_a_token_prices_weights_limits_and_accounts_change_under_open_jobs(idle_relay):
    relay = idle_relay
    relay.use_file(ROUTE.format(1e9, "replicate", 1))
    node = await relay.start()
    running = await relay.held()
    waiting = asyncio.create_task(relay.ended(running))

    relay.sim.api_key = "r8_the_second_token"
    other = await relay.add_account("other", ReplicateSim(run_seconds=0.02))
    relay.use_file(ROUTE.format(0, "other", 2))
    reload(relay, {"providers.replicate.api_key": relay.sim.api_key, "providers.replicate.jobs_in_flight_max": 1})
    unsent = await relay.submit()
    routed = await relay.ended(await relay.client.submit_to_route("paint", {"prompt": "x"}, key="routed"))
    assert (routed.state, routed.provider, len(other.bills), len(relay.sim.bills)) == ("completed", "other", 1, 1)

    await relay.sim.finish(webhook=False)
    await relay.sql("UPDATE tasks SET due_at = now() WHERE kind = 'poll'")
    node.process.ledger.signals.emit(task_topic("poll", "replicate"))
    ended = [await waiting, await relay.ended(unsent)]
    assert [(job.state, float(job.cost.amount)) for job in ended] == [("completed", 1), ("completed", 2)]
    await eventually(lambda: len(node.process._wirings) == 1)


async def test_a_copy_outlasts_reloads_and_new_hosts_hold_for_the_next_job(idle_relay):
    relay, picture, go_on = idle_relay, image("PNG"), asyncio.Event()

    async def serve(request):
        await go_on.wait()
        return web.Response(body=picture)

    relay.configure({"timing.lease_seconds": 60})  # A lease that lapsed would fetch the file again.
    await relay.start()
    async with Endpoint(serve) as host:
        copying = await relay.submit({"output": f"{host.url}/first.png"})
        await eventually(lambda: host.requests)
        for _ in range(3):
            reload(relay, {"providers.replicate.asset_hosts": "127.0.0.1,localhost"})
        assert (await relay.run()).state == "completed"
        go_on.set()
        jobs = [await relay.ended(copying), await relay.run({"output": f"{host.other_url}/second.png"})]
    assert [job.output_assets[0].size for job in jobs] == [len(picture)] * 2
    assert [path for path, _, _ in host.requests] == ["/first.png", "/second.png"]


async def test_a_process_that_cannot_wire_new_settings_goes_on_with_the_old(relay):
    reload(relay, {"facade.provider": "gone", "providers.replicate.api_key": "r8_wrong"})
    assert (await relay.run()).state == "completed" and (await scrape(relay.http)).total("settings_refused") == 1
    reload(relay, {"facade.provider": None, "providers.replicate.api_key": relay.sim.api_key})


async def test_no_job_is_lost_or_paid_twice_while_reloads_come_under_traffic(relay):
    relay.sim.faults.update({"slow_create": 0.3, "slow_seconds": 0.3})
    jobs = []
    for rate in range(1000, 1005):
        submitting = asyncio.create_task(relay.submit_many(8))
        await eventually(lambda jobs=jobs: len(relay.calls("create")) > len(jobs))
        reload(relay, {"providers.replicate.creates_per_second": rate})
        jobs += await submitting
    assert {job.state for job in await relay.assert_promises(jobs)} == {"completed"}


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.long)])
async def test_serve_follows_its_files_and_shows_what_it_does_not_take(idle_relay, workers):
    relay, token = idle_relay, idle_relay.folder / "token"
    token.write_text(relay.sim.api_key)
    relay.configure({"providers.replicate.api_key": None, "providers.replicate.api_key_file": token})
    relay.use_file("# Nothing yet.\n")
    node = await relay.spawn(**({"command": two_workers()} if workers > 1 else {}))

    async def shows(refused, needing_restart):
        figures = ("settings_refused", "settings_needing_restart")
        await scrape(relay.http, until=lambda page: tuple(map(page.total, figures)) == (refused, needing_restart))

    relay.sim.api_key = "r8_the_second_token"
    token.write_text(relay.sim.api_key)
    relay.use_file("[timing]\nreconcile_seconds = 99\n")
    await shows(0, 1)
    assert "not in effect: timing.reconcile_seconds." in node.log.read_text()

    relay.use_file("[timing\n")
    await shows(1, 1)
    if workers > 1:  # The workers that replace them must have the last good settings, though the file is bad.
        for worker in workers_of(node):
            worker.kill()
    assert (await relay.ended(await relay.client.submit("replicate", MODEL, {}, key="a"))).state == "completed"

    relay.use_file("")
    node.child.send_signal(signal.SIGHUP)
    await shows(0, 0)
    assert node.running and "r8_" not in node.log.read_text() and "Traceback" not in node.log.read_text()
