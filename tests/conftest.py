import asyncio
import gc
import os
import sys

import pytest
import uvloop
from hypothesis import settings

from jobrelay.local.servers import LocalServers
from tests.support import forks
from tests.support.relay import Cluster, Relay
from tests.support.s3 import LocalS3
from tests.support.shared import new_tenant, shared_installation

# Many container images turn cached bytecode off. Every process that a test starts would then compile jobrelay anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

gc.set_threshold(50_000)  # With the default, collections slow down the imports of every worker.

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": uvloop.new_event_loop}


def pytest_itemcollected(item):
    if item.path.parent.name == "chaos":
        item.add_marker("faults")


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    forks.warm_up()
    with LocalServers(tmp_path_factory.mktemp("servers")) as servers:
        cluster = Cluster(servers)
        cluster.set_fsync("off")
        yield cluster


@pytest.fixture
def with_fsync(cluster):
    """`jobrelay doctor` fails a PostgreSQL that runs without it."""
    cluster.ensure_running()
    cluster.set_fsync("on")
    yield
    cluster.set_fsync("off")


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    server = LocalS3(tmp_path_factory.mktemp("s3"))
    server.start()
    yield server
    server.stop()


@pytest.fixture(scope="module")
def shared_relay(cluster, tmp_path_factory):
    """A module that needs other roles or settings defines this fixture again."""
    with shared_installation(cluster, tmp_path_factory.mktemp("shared")) as relay:
        yield relay


@pytest.fixture
async def tenant(shared_relay):
    async with new_tenant(shared_relay) as tenant:
        yield tenant


@pytest.fixture
async def idle_relay(cluster, tmp_path):
    """An installation of its own, with no process running yet."""
    # A test may have stopped them.
    await asyncio.to_thread(cluster.ensure_running)
    async with Relay(cluster, tmp_path) as relay:
        yield relay


@pytest.fixture
async def relay(idle_relay):
    await idle_relay.start()
    return idle_relay


@pytest.fixture(params=["directory", "s3"])
async def idle_relay_on_each_store(request, idle_relay):
    if request.param == "s3":
        await idle_relay.use_s3(request.getfixturevalue("s3_server"))
    return idle_relay


@pytest.fixture
async def relay_on_each_store(idle_relay_on_each_store):
    await idle_relay_on_each_store.start()
    return idle_relay_on_each_store
