"""Callbacks that hang, and other tenants' callbacks to the same host."""

import asyncio

from aiohttp import web

from jobrelay.workers.notifier import CALLS_PER_HOST, CALLS_PER_HOST_IN_ALL
from tests.support.endpoint import Endpoint
from tests.support.waiting import eventually


async def test_hanging_callbacks_delay_no_other_tenant_and_a_host_gets_only_so_many(idle_relay):
    relay, released = idle_relay, asyncio.Event()
    relay.configure({"callbacks.private_hosts": "127.0.0.1", "callbacks.timeout_seconds": 300})
    relay.configure({"timing.lease_seconds": 60})  # A lease that ran out could add a call to the count.
    await relay.start()

    async def take(request):
        if request.path == "/hang":
            await released.wait()
        return web.Response()

    def count(path):
        return sum(to == path for to, _, _ in host.requests)

    async def end_jobs(tenant, jobs, path):
        client = relay.client_with(await relay.new_key(tenant))
        options = {"client": client, "callback_url": host.url + path}
        await relay.all_ended(await relay.submit_many(jobs, {"shape": "text"}, **options))

    async with Endpoint(take) as host:
        await end_jobs("alice", 200, "/hang")
        await end_jobs("bob", 20, "/bob")
        await eventually(lambda: count("/bob") == 20)
        assert count("/hang") == CALLS_PER_HOST

        others = 7
        for number in range(others):
            await end_jobs(f"slow-{number}", CALLS_PER_HOST, "/hang")
        await end_jobs("bob", 5, "/bob")
        await eventually(lambda: count("/bob") == 25)
        assert 3 * CALLS_PER_HOST < count("/hang") <= CALLS_PER_HOST_IN_ALL + others

        released.set()
        await eventually(lambda: count("/hang") == 200 + others * CALLS_PER_HOST)
