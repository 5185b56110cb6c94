"""The release before this one keeps running through `jobrelay migrate`, and beside its successor."""

import asyncio
import io
import subprocess
import sys
import tarfile

import pytest

from tests.support.nodes import clean_environment
from tests.support.pages import ROOT

RELEASE = "1cfd324"


@pytest.mark.long
async def test_a_running_release_keeps_working_through_the_migration(idle_relay):
    relay, folder = idle_relay, idle_relay.folder / "release"
    source = subprocess.run(["git", "archive", RELEASE, "jobrelay"], cwd=ROOT, capture_output=True, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(source)) as archive:
        archive.extractall(folder, filter="data")
    command = [
        sys.executable,
        "-c",
        f"import sys; sys.path.insert(0, {str(folder)!r}); import jobrelay.cli.main as m; m.main()",
    ]

    def released(*arguments):
        variables = clean_environment() | relay.variables
        return subprocess.run([*command, *arguments], env=variables, capture_output=True, text=True, check=True).stdout

    await relay.sql("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    relay.configure({"timing.missing_grace_seconds": None, "timing.poll_first_with_webhooks_seconds": 1})
    await asyncio.to_thread(released, "migrate")
    relay.api_key = (await asyncio.to_thread(released, "keys", "create", "--tenant", "default", "--operator")).strip()
    relay.client = relay.client_with(relay.api_key)
    old = await relay.spawn(command=command)

    during, _ = await asyncio.gather(relay.submit_many(200), relay.command("migrate"))
    assert (await relay.http.get("/readyz")).status_code == 200
    after = await relay.all_ended(await relay.submit_many(20))
    new = await relay.start()
    beside = await relay.submit_many(100, {"files": 2}, client=relay.client_with(relay.api_key, new.url))
    jobs = await relay.all_ended([*during, *after, *beside, *await relay.submit_many(100)])

    assert await old.terminate() == 0 and "Traceback" not in old.log.read_text()
    relay.client = relay.client_with(relay.api_key, new.url)
    assert {job.state for job in await relay.assert_promises([*jobs, await relay.submit()])} == {"completed"}
