"""The Vercel AI SDK's real packages: the last line that never polls for an image, and the one that does."""

import asyncio
import json
import subprocess
from pathlib import Path

import pytest

from jobrelay.api.facade import creating
from tests.support.facade import ROOT
from tests.support.javascript import node_environment
from tests.support.pages import blocks

(GUIDE,) = (block.text for block in blocks("js") if block.name == "facade#the-vercel-ai-sdk")
VERSIONS = {"2": ("ai@6.0.347", "@ai-sdk/replicate@2.0.57"), "3": ("ai@7.1.21", "@ai-sdk/replicate@3.0.46")}
BAD = {"sim": {"reject": "- input.aspect_ratio: must be one of 1:1, 16:9"}}


async def application(version, url, key, **flows):
    """Each flow is options for `generateImage`, or None for the guide's code."""
    variables = await asyncio.to_thread(node_environment, *VERSIONS[version], "zod@4.1.13")
    guide = GUIDE.replace(f"https://jobs.example.com{ROOT}", url)
    given = json.dumps({"key": key, "baseURL": url, "guide": guide, "flows": flows})
    command = ["node", Path(__file__).with_name("ai_sdk.cjs"), given]
    done = await asyncio.to_thread(subprocess.run, command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.timeout(400)
@pytest.mark.parametrize("version", VERSIONS)
async def test_it_gets_a_refusals_cause_a_slow_image_and_four_different_ones(relay, monkeypatch, version):
    monkeypatch.setattr(creating, "WAIT_SECONDS_MAX", 1)
    through = (version, relay.url + ROOT, relay.api_key)
    seen = await application(*through, slow={"sim": {"run_seconds": 2}}, four={"n": 4}, guide=None, again=None)
    assert len(seen["slow"]) == 1 and len(set(seen["four"])) == len(set(seen["guide"])) == 4, seen
    assert seen["again"] == seen["guide"] and len(relay.sim.bills) == 1 + 4 + 4

    monkeypatch.undo()
    direct = await application(version, relay.sim.base_url, relay.sim.api_key, bad=BAD)
    assert await application(*through, bad=BAD) == direct == {"bad": [422, BAD["sim"]["reject"]]}


@pytest.mark.long
@pytest.mark.timeout(400)
async def test_images_that_take_about_a_minute_arrive(relay):
    flows = {f"in_{seconds}": {"sim": {"run_seconds": seconds}} for seconds in (57, 65)}
    for seen in await asyncio.gather(*(application(it, relay.url + ROOT, relay.api_key, **flows) for it in VERSIONS)):
        assert [len(images) for images in seen.values()] == [1, 1], seen
    assert len(relay.sim.bills) == 4
