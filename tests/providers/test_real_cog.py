"""Replicate's open-source model server itself, with no simulator."""

import asyncio
import os
import shutil
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from jobrelay.client import calls
from jobrelay.local.ports import free_port
from tests.support.environments import environment
from tests.support.waiting import eventually


@pytest.fixture
async def cog_url(tmp_path):
    programs = await asyncio.to_thread(environment, "cog", "cog==0.23.1", "coglet==0.23.1")
    folder, port = tmp_path / "cog", free_port()
    folder.mkdir()
    shutil.copy(Path(__file__).with_name("predictor.py"), folder)
    # Nothing is inherited, so no error reporting or tracing is on. The server starts its worker as plain `python`.
    variables = {
        "PATH": f"{programs}{os.pathsep}{os.defpath}",
        "PORT": str(port),
        "TMPDIR": str(folder),
        "OTEL_SDK_DISABLED": "true",
        "COG_PREDICT_TYPE_STUB": "predictor.py:Predictor",
    }
    command = [programs / "python", "-m", "cog.server.http", "--host", "127.0.0.1"]
    server = subprocess.Popen(command, cwd=folder, env=variables, stdin=subprocess.DEVNULL, start_new_session=True)
    try:
        async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http:

            async def is_ready():
                with suppress(httpx.TransportError):
                    return (await http.get("/health-check")).json()["status"] == "READY"

            await eventually(is_ready, 60)
        yield f"http://127.0.0.1:{port}"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


async def test_files_failure_cancel_live_output_and_more_jobs_than_slots(idle_relay, cog_url, tmp_path):
    relay, gate = idle_relay, tmp_path / "gate"
    relay.configure({"providers.cog.kind": "cog", "providers.cog.base_url": cog_url, "providers.cog.live_output": True})
    await relay.start()

    def submit(words, **fields):
        return relay.client.submit("cog", "predictor", {"words": words, **fields}, key=words)

    painted = await relay.ended(await submit("red green", as_files=True))
    assert (painted.state, painted.output) == ("completed", [it.url for it in painted.output_assets])
    assert [(await relay.http.get(url)).text for url in painted.output] == ["red", "green"]

    failed = await relay.ended(await submit("please fail"))
    assert (failed.state, failed.error.code) == ("failed", "provider_failed")
    assert "asked to fail" in failed.error.message

    async def waits_after(job, output):
        live = await relay.client.send(calls.live(job.job_id))
        return live.output == output and "waiting" in (live.logs or "")

    endless = await submit("never ends", wait_for=str(gate))
    await eventually(lambda: waits_after(endless, ["never"]))
    await relay.client.cancel(endless.job_id)
    assert (await relay.ended(endless)).state == "canceled"

    talking = await submit("one two three", wait_for=str(gate))
    await eventually(lambda: waits_after(talking, ["one", "two"]))
    queued = [await submit(f"job {number}") for number in range(4)]
    for job in queued:
        busy = await relay.when(job, lambda it: "409" in (it.waiting.last_error or ""))
        assert busy.state == "creating"
    gate.touch()
    outputs = [job.output for job in await relay.all_ended([talking, *queued])]
    assert outputs == [["one", "two", "three"], *(["job", str(number)] for number in range(4))]
    assert len(await relay.completions(8)) == 8 and await relay.reviews() == []
