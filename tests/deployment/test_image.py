"""The Dockerfile, built on a stand-in for its base image, and run without an engine."""

import asyncio
import re
import shutil
import signal

import psutil
import pytest

from jobrelay.local.child import Child
from tests.support.images import Buildah, run
from tests.support.pages import ROOT
from tests.support.waiting import eventually

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]

OPTIONAL_PARTS = "import aws_msk_iam_sasl_signer, opentelemetry.sdk"


@pytest.fixture
def image(tmp_path):
    buildah = Buildah(tmp_path / "buildah")
    (base,) = set(re.findall(r"^FROM (\S+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE))
    try:
        buildah.stand_in_for(base)
        yield buildah, *buildah.build(ROOT)
    finally:
        shutil.rmtree(tmp_path / "buildah", ignore_errors=True)


async def test_the_image_runs_a_job_as_its_own_user(image, idle_relay, s3_server, tmp_path):
    (buildah, container, config), relay = image, idle_relay
    await relay.use_s3(s3_server)
    database = await asyncio.to_thread(relay.cluster.create_database, f"{relay.name}_image")
    relay.configure({"database.url": database, "kafka.topic_prefix": f"{relay.name}.image"})
    relay.configure({"server.host": "127.0.0.1", "server.port": relay.port})
    inside = buildah.in_container(container, relay.variables)
    jobrelay = [*inside, *config["Entrypoint"]]

    await asyncio.to_thread(run, *jobrelay, "migrate")
    relay.client = relay.client_with(await asyncio.to_thread(run, *jobrelay, "keys", "create", "--tenant", "default"))
    await asyncio.to_thread(run, *inside, "python", "-c", OPTIONAL_PARTS)
    assert await asyncio.to_thread(run, *inside, "find", "/opt/jobrelay", "-writable") == ""

    child = Child("The container", tmp_path, signal.SIGTERM)
    child.spawn([*jobrelay, *config["Cmd"]])
    try:
        await eventually(lambda: "Listening on" in (tmp_path / "server.log").read_text() or not child.pid, 120)
        assert child.pid, child.failure("stopped")
        (server,) = [it for it in psutil.Process(child.pid).children(recursive=True) if it.name() == "jobrelay"]
        assert set(server.uids()) == {int(config["User"])} != {0}

        (job,) = await relay.assert_promises([await relay.submit()])
        assert job.state == "completed" and job.output_assets

        server.terminate()
        await eventually(lambda: not child.pid)
        assert "Traceback" not in (tmp_path / "server.log").read_text()
    finally:
        child.kill()
