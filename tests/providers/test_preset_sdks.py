"""A preset and its provider's own SDK do the same jobs on one simulator. They must ask alike, and read alike."""

import asyncio
import json
import subprocess
from contextlib import suppress
from itertools import groupby

import pytest

from jobrelay.sim.catalog import FROM_EXCHANGES
from jobrelay.sim.exchanges import keys
from jobrelay.sim.script import Script
from jobrelay.sim.toml import as_toml
from tests.support.environments import environment

# Each program defines `run`, which does one job. It returns the files' bytes, the error and the usage.
FRAME = """
import hashlib, json, sys, time

def only_loopback(event, details):
    if event in ("socket.getaddrinfo", "socket.connect"):
        host = details[0] if event == "socket.getaddrinfo" else details[1][0]
        assert host == "127.0.0.1", host

sys.addaudithook(only_loopback)
origin, key, model, given = sys.argv[1], sys.argv[2], sys.argv[3], json.loads(sys.argv[4])

def until(read, has_ended):
    while not has_ended(job := read()):
        time.sleep(0.05)
    return job

%s

for _ in sys.stdin:
    files, error, usage = run()
    print(json.dumps([[hashlib.sha256(it).hexdigest() for it in files], error, usage]), flush=True)
"""
VEO = """
from google import genai
%s
def run():
    started = client.models.generate_videos(model=model, source={"prompt": given["instances"][0]["prompt"]})
    done = until(lambda: client.operations.get(started), lambda it: it.done)
    if done.error or not done.response.generated_videos:
        return [], done.error["message"] if done.error else done.response.rai_media_filtered_reasons[0], None
    return [content(it.video) for it in done.response.generated_videos], None, None
"""
GEMINI = """
client = genai.Client(api_key=key, http_options={"base_url": origin})
# The SDK takes a file's name only from an HTTPS link, and then asks its own base URL.
content = lambda video: client.files.download(file=video.uri.replace("http:", "https:"))
"""
VERTEX = """
from google.oauth2.service_account import Credentials
scopes = ["https://www.googleapis.com/auth/cloud-platform"]
client = genai.Client(
    vertexai=True,
    project="simulated",
    location="us-central1",
    credentials=Credentials.from_service_account_file("key.json", scopes=scopes),
    http_options={"base_url": origin, "api_version": "v1"},
)
content = lambda video: video.video_bytes
"""
ANTHROPIC = """
import anthropic
batches = anthropic.Anthropic(api_key=key, base_url=origin, max_retries=0).messages.batches
def run():
    id = batches.create(**given).id
    counts = until(lambda: batches.retrieve(id), lambda it: it.processing_status == "ended").request_counts
    results = batches.results(id)
    return [results.http_response.read()], None if counts.succeeded else '"errored":1', counts.to_dict()
"""
LUMA = """
import httpx, lumaai
generations = lumaai.LumaAI(auth_token=key, base_url=origin + "/dream-machine/v1", max_retries=0).generations
def run():
    id = generations.create(**given).id
    done = until(lambda: generations.get(id), lambda it: it.state in ("completed", "failed"))
    return [httpx.get(done.assets.video).content] if done.assets else [], done.failure_reason, None
"""
ELEVENLABS = """
from elevenlabs import ElevenLabs
dubbing = ElevenLabs(api_key=key, base_url=origin).dubbing
def run():
    id = dubbing.create(**given, name="mine").dubbing_id
    done = until(lambda: dubbing.get(id), lambda it: it.status in ("dubbed", "failed"))
    if done.error:
        return [], done.error, None
    return [b"".join(dubbing.audio.get(id, given["target_lang"]))], None, {"duration": done.media_metadata.duration}
"""
ASSEMBLYAI = """
import assemblyai
assemblyai.settings.api_key, assemblyai.settings.base_url, assemblyai.settings.polling_interval = key, origin, 0.05
def run():
    config = assemblyai.TranscriptionConfig(speech_models=[model])
    done = assemblyai.Transcriber().transcribe(given["audio_url"], config)
    return [], done.error, done.audio_duration and {"audio_duration": done.audio_duration}
"""
SDKS = {
    # From version 3 on, this SDK makes videos only on Vertex AI.
    "gemini": ("google-genai==2.34.0", VEO % GEMINI),
    "vertex": ("google-genai==3.12.0", VEO % VERTEX),
    "anthropic": ("anthropic==2.25.0", ANTHROPIC),
    "luma": ("lumaai==1.21.0", LUMA),
    "elevenlabs": ("elevenlabs==2.86.0", ELEVENLABS),
    "assemblyai": ("assemblyai==1.8.2", ASSEMBLYAI),
}
# The presets add these to a create, to hear of its end and to find it again.
OURS = ("callback_url", "webhook_url", "name")


def requests_to(sim):
    """Take the requests about the newest job, without its id or repeated polls."""
    key = list(sim.jobs.values())[-1].key
    received = [
        (it.method, it.path, it.body and {name: value for name, value in it.body.items() if name not in OURS})
        for it in sim.received
    ]
    sim.received.clear()
    return [text for text, _ in groupby(json.dumps(it, sort_keys=True).replace(key, "KEY") for it in received)]


def account_with_key_file(sim, folder):
    """Both sides read the same service account's file, whose token server is the simulator."""
    key = {"type": "service_account", "client_email": keys.ISSUER, "private_key": keys.service_key_text()}
    (folder / "key.json").write_text(json.dumps(key | {"token_uri": sim.url + keys.TOKEN_PATH}))
    return {"preset": sim.preset, "base_url": sim.base_url, "google_key_file": str(folder / "key.json")}


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", [pytest.param(it, marks=() if it == "gemini" else pytest.mark.long) for it in SDKS])
async def test_a_preset_and_its_official_sdk_agree(idle_relay, tmp_path, name):
    relay, (requirement, program) = idle_relay, SDKS[name]
    python = await asyncio.to_thread(environment, name, requirement) / "python"
    async with FROM_EXCHANGES[name](run_seconds=0) as sim:
        account = account_with_key_file(sim, tmp_path) if name == "vertex" else sim.account()
        relay.use_file(f"providers.{name} = {as_toml(account)}")
        await relay.start()
        given = {field: value for field, value in sim.job_input().items() if field != "sim"}
        arguments = ("-I", "-c", FRAME % program, sim.url, sim.api_key, sim.model, json.dumps(given))
        # A bare environment, so that no key, proxy or profile of the user's is read.
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        sdk = await asyncio.create_subprocess_exec(
            python, *arguments, env={"HOME": str(tmp_path)}, cwd=tmp_path, **pipes
        )
        try:
            for end in (it for it in ("succeeded", "failed", "filtered") if it in sim.book.views):
                sim.script = Script(status=end)
                sdk.stdin.write(b"\n")
                line = await sdk.stdout.readline()
                assert line, (await sdk.stderr.read()).decode()
                (hashes, error, usage), asked = json.loads(line), requests_to(sim)
                made = list(sim.jobs.values())[-1]
                assert end != "succeeded" or len(hashes) == made.file_count
                assert hashes == [made.file(index).sha256() for index in range(len(hashes))]

                job = await relay.ended(await relay.client.submit(name, sim.model, given, key=end))
                made = sim.jobs[job.provider_job_id]
                assert requests_to(sim) == asked
                assert [it.sha256 for it in job.output_assets] == [
                    made.file(index).sha256() for index in range(len(hashes))
                ]
                assert (job.state, error is None) == (("completed", True) if end == "succeeded" else ("failed", False))
                assert error is None or error in job.error.message
                assert job.usage == usage
        finally:
            with suppress(ProcessLookupError):
                sdk.kill()
            await sdk.wait()
        await relay.stop_all()
