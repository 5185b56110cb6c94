import asyncio
import json
from collections import namedtuple
from contextlib import AsyncExitStack

import httpx
import pytest
from aiohttp import web

from jobrelay.sim.replicate import ReplicateSim
from jobrelay.sim.server import hang_up, listening

Received = namedtuple("Received", "headers body")


class Receiver:
    """Keeps each webhook. It answers with `statuses` first (0 hangs up), and then with 200."""

    def __init__(self):
        self.received = []
        self.statuses = []

    async def handle(self, request):
        self.received.append(Received(dict(request.headers), await request.read()))
        status = self.statuses.pop(0) if self.statuses else 200
        if not status:
            hang_up(request)
        return web.Response(status=status or 200, headers={"Location": "/hook"})

    @property
    def bodies(self):
        return [json.loads(webhook.body) for webhook in self.received]


class Caller(httpx.AsyncClient):
    async def create(self, headers=None, input=None, **script):
        body = {"input": {"sim": script, **(input or {})}}
        return await self.post("/models/acme/painter/predictions", json=body, headers=headers)

    async def start(self, **script):
        return (await self.create(**script)).raise_for_status().json()

    async def subscribe(self, receiver, events=("start", "completed"), **script):
        body = {"input": {"sim": script}, "webhook": receiver.url, "webhook_events_filter": events}
        return (await self.post("/models/acme/painter/predictions", json=body)).raise_for_status().json()

    async def read(self, id):
        return (await self.get(f"/predictions/{id}")).raise_for_status().json()


@pytest.fixture
async def sim():
    async with ReplicateSim(run_seconds=0) as simulator:
        yield simulator


@pytest.fixture
def caller_of():
    def connect(simulator):
        headers = {"Authorization": f"Bearer {simulator.api_key}"}
        # Plain HTTP only, so loading certificates would just slow each test.
        return Caller(base_url=simulator.base_url, headers=headers, timeout=20, verify=False, trust_env=False)

    return connect


@pytest.fixture
async def caller(sim, caller_of):
    async with caller_of(sim) as client:
        yield client


@pytest.fixture
async def serve():
    """Starts a simulator for the length of the test, and gives it with a client that sends these headers."""
    async with AsyncExitStack() as stack:

        async def start(simulator, headers=None):
            await stack.enter_async_context(simulator)
            headers = {"Authorization": f"Bearer {simulator.api_key}"} if headers is None else headers
            client = httpx.AsyncClient(
                base_url=simulator.base_url, headers=headers, timeout=20, verify=False, trust_env=False
            )
            return simulator, await stack.enter_async_context(client)

        yield start


@pytest.fixture
async def receiver():
    receiver = Receiver()
    async with listening([web.post("/hook", receiver.handle)], 0) as origin:
        receiver.url = f"{origin}/hook"
        yield receiver


@pytest.fixture
def until():
    async def wait(condition):
        async with asyncio.timeout(20):
            while not condition():
                await asyncio.sleep(0.005)

    return wait
