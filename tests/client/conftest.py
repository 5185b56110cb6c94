"""Two worlds behind one interface: a real installation with a simulated provider, and the fake."""

import inspect
import secrets
from contextlib import ExitStack
from functools import partial

import httpx
import pytest
from anyio.from_thread import start_blocking_portal

from jobrelay.client import ApiError, AsyncClient, Client
from jobrelay.client.fake import FakeRelay, ModelError
from tests.support.relay import Relay
from tests.support.waiting import eventually

TOKENS = ["Once ", "upon ", "a time"]
SETTINGS = """
[providers.replicate.prices]
"acme/painter" = { per_job = 0.25 }
"acme/broken" = { per_job = 0.25 }
"acme/slow" = { per_job = 0.25 }

[routes.portraits]
targets = [{ provider = "replicate", model = "acme/painter" }]
"""
SCRIPTS = {
    "acme/broken": {"status": "failed"},
    "acme/slow": {"hold": True},
    "acme/writer": {"hold": True, "tokens": TOKENS},
}


class World:
    """`painter` makes an image, `broken` fails, `slow` runs until it is finished, and `writer` has no price."""

    tokens = TOKENS
    prompt = "a fox"

    def request(self, name="painter", **fields):
        """The provider, the model and the input. Only the simulator reads `sim`."""
        model = f"acme/{name}"
        return "replicate", model, {"prompt": self.prompt, "sim": SCRIPTS.get(model, {}), **fields}


class RealWorld(World):
    def __init__(self, relay, portal):
        self._relay, self._portal = relay, portal
        self._key = portal.call(relay.new_key, f"tenant-{secrets.token_hex(4)}")
        self.prompt = f"fox {secrets.token_hex(4)}"  # The simulator has the jobs of other tests too.

    def client(self):
        return Client(self._relay.url, self._key)

    def async_client(self):
        return AsyncClient(self._relay.url, self._key)

    def _provider_job_id(self, job):
        async def bound():
            return (await self._relay.client.get(job.job_id)).provider_job_id

        return self._portal.call(eventually, bound)

    def write_token(self, job, number):
        self._portal.call(self._relay.sim.step, self._provider_job_id(job))

    def finish(self, job):
        self._portal.call(self._relay.sim.finish, self._provider_job_id(job))

    def inputs_sent(self):
        return [job.input for job in list(self._relay.sim.jobs.values()) if job.input["prompt"] == self.prompt]

    def open_link(self, url):
        response = httpx.get(url, verify=False)
        return response.content if response.is_success else response.json()["code"]


class FakeWorld(World):
    def __init__(self):
        self._fake = fake = FakeRelay()
        fake.model("acme/painter", price="0.25")
        fake.model("acme/broken", ModelError("out of memory"), price="0.25")
        fake.model("acme/slow", price="0.25", hold=True)
        fake.model("acme/writer", TOKENS, hold=True)
        self.client, self.async_client = fake.client, fake.async_client

    def write_token(self, job, number):
        self._fake.show(job.job_id, text=TOKENS[number], logs=f"\nToken {number + 1}")

    def finish(self, job):
        self._fake.finish(job.job_id)

    def inputs_sent(self):
        return [sent.input for sent in self._fake.sent]

    def open_link(self, url):
        try:
            return self._fake.read(url)
        except ApiError as error:
            return error.code


class Awaited:
    """An `AsyncClient` that a blocking test can call."""

    def __init__(self, client, portal):
        self._client, self._portal = client, portal

    def __getattr__(self, name):
        def call(*arguments, **options):
            method = partial(getattr(self._client, name), *arguments, **options)
            return self._portal.call(method) if inspect.iscoroutinefunction(method) else self._items(method())

        return call

    def _items(self, items):
        async def next_item():
            return await anext(items, None)

        while (item := self._portal.call(next_item)) is not None:
            yield item


@pytest.fixture(scope="module")
def portal():
    with start_blocking_portal() as portal:
        yield portal


@pytest.fixture(scope="module")
def priced_relay(cluster, portal, tmp_path_factory):
    cluster.ensure_running()
    with portal.wrap_async_context_manager(Relay(cluster, tmp_path_factory.mktemp("client"))) as relay:
        relay.use_file(SETTINGS)
        portal.call(relay.spawn)
        yield relay


@pytest.fixture
def real_world(priced_relay, portal):
    return RealWorld(priced_relay, portal)


@pytest.fixture(params=["real", "fake"])
def world(request):
    return request.getfixturevalue("real_world") if request.param == "real" else FakeWorld()


@pytest.fixture(params=["blocking", "async"])
def either(request, portal):
    """Opens a client of one kind, given how to make each kind."""
    with ExitStack() as opened:

        def open_client(blocking, asynchronous):
            if request.param == "blocking":
                return opened.enter_context(blocking())
            return Awaited(opened.enter_context(portal.wrap_async_context_manager(asynchronous())), portal)

        yield open_client


@pytest.fixture
def client(world, either):
    return either(world.client, world.async_client)
