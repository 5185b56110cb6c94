"""One running installation for all the tests of a module, each of which is a tenant of its own."""

import asyncio
import copy
import secrets
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager

from anyio.from_thread import start_blocking_portal

from jobrelay.server.roles import ROLES
from tests.support.relay import Relay


@contextmanager
def shared_installation(cluster, folder, roles=ROLES, settings=None):
    """Its simulator runs on a thread of its own, because each test has a new event loop."""
    cluster.ensure_running()
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(Relay(cluster, folder)) as relay:
        relay.configure({"timing.lease_seconds": None, **(settings or {})})  # Its process is never killed.
        portal.call(relay.spawn, roles)
        yield relay


@asynccontextmanager
async def new_tenant(relay):
    """A `Relay` that calls as a new tenant. It has no `sim` and no `nodes`, since those belong to every test."""
    await asyncio.to_thread(relay.cluster.ensure_running)
    tenant = copy.copy(relay)
    del tenant.sim, tenant.nodes
    tenant.tenant = f"tenant-{secrets.token_hex(4)}"
    async with AsyncExitStack() as tenant._cleanup:
        await tenant.call_as(tenant.tenant, "tenant")
        yield tenant
