"""The official clients whose requirements conflict with the project's."""

import asyncio
import json
import subprocess

import pytest

from jobrelay.sim.bfl import BflSim
from jobrelay.sim.runpod import RunpodSim
from tests.support.environments import environment

pytestmark = pytest.mark.long

RUNPOD = """
import json, sys, runpod
runpod.api_key, runpod.endpoint_url_base = sys.argv[1:]
endpoint = runpod.Endpoint("mine")
done = endpoint.run({"prompt": "a fox"})
held = endpoint.run({"sim": {"hold": "starting"}})
print(json.dumps([done.output(timeout=60), done.status(), held.status(), held.cancel()["status"], held.status()]))
"""

BFL = """
import json, sys
from blackforest import BFLClient
from blackforest.types.general.client_config import ClientConfig
config = ClientConfig(sync=True, polling_interval=0.1)
print(json.dumps(BFLClient(*sys.argv[1:]).generate("flux-pro-1.1", {"prompt": "a fox"}, config).result))
"""


def last_line(name, version, program, *arguments, home):
    command = [environment(name, f"{name}=={version}") / "python", "-I", "-c", program, *arguments]
    # A bare environment, so that no key, proxy or profile of the user's is read.
    run = subprocess.run(command, env={"HOME": str(home)}, capture_output=True, text=True, timeout=120)
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout.splitlines()[-1])


async def test_runpod(tmp_path):
    async with RunpodSim(run_seconds=0) as sim:
        seen = await asyncio.to_thread(last_line, "runpod", "1.12.0", RUNPOD, sim.api_key, sim.base_url, home=tmp_path)
    output = {"image_url": f"{sim.url}/files/{sim.bills[0][0]}/out-0.png"}
    assert seen == [output, "COMPLETED", "IN_QUEUE", "CANCELLED", "CANCELLED"]


async def test_blackforest(tmp_path):
    async with BflSim() as sim:
        result = await asyncio.to_thread(last_line, "blackforest", "0.1.3", BFL, sim.api_key, sim.url, home=tmp_path)
    [(id, billed)] = sim.bills
    assert result["sample"].startswith(f"{sim.url}/files/{id}/")
    assert result["prompt"] == billed["prompt"] == "a fox"
