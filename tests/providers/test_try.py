"""`jobrelay providers try` against each simulator, and its recording's replay once that simulator has gone."""

import asyncio
import hashlib
import json
import re
import signal

import pytest

from jobrelay.conformance.subjects import BUILT_IN
from jobrelay.local.ports import free_port
from jobrelay.recording import replay
from jobrelay.recording.assumptions import UNVERIFIED, end_of, verdicts
from jobrelay.recording.masking import Masker
from jobrelay.recording.plan import Plan
from jobrelay.recording.records import Exchange, Message, Step
from jobrelay.recording.run import try_job
from jobrelay.schemas.errors import JobrelayError
from jobrelay.server.http import listen
from jobrelay.sim.fal import STORAGE_TOKEN, FalSim
from jobrelay.sim.faults import HANG_UP, Faults
from jobrelay.sim.openai import OpenAIBatchSim
from jobrelay.sim.replicate import ReplicateSim
from jobrelay.sim.runpod import RunpodSim
from jobrelay.sim.runway import RunwaySim
from jobrelay.sim.toml import as_toml
from tests.support import forks
from tests.support.nodes import JOBRELAY, clean_environment
from tests.support.pages import ROOT, blocks
from tests.support.values import image, settings_with
from tests.support.waiting import eventually

QUICK = {"poll_first_seconds": 0.02, "poll_interval_seconds_max": 0.1, "end_grace_seconds": 60}


def configure(folder, sim, public_url=None, timing=None, **fields):
    tables = {"public_url": public_url, "timing": QUICK | (timing or {}), "providers": {"acme": sim.account() | fields}}
    (folder / "jobrelay.toml").write_text("".join(f"{name} = {as_toml(it)}\n" for name, it in tables.items() if it))
    return folder / "jobrelay.toml"


async def tried(folder, sim, job_input=None, *, cancel=False, webhooks=None, **settings):
    """Runs one job, and leaves its recording in `recording.json`."""
    webhooks = sim.traits.has_webhooks if webhooks is None else webhooks
    with listen("127.0.0.1", 0) as listener:
        public_url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        sim.webhook_url = f"{public_url}/webhooks/acme" if webhooks and sim.traits.account_webhooks else None
        config = configure(folder, sim, public_url, **settings)
        plan = Plan("acme", sim.model, json.dumps(job_input or sim.job_input()), config, webhooks=webhooks)
        await try_job(plan, listener if webhooks else None, folder / "files", lambda *_: None, cancel=cancel)
    (folder / "recording.json").write_bytes(plan.masked_recording().encoded())
    return plan.recording


async def replayed(folder, config=None):
    return [it.detail for it in await asyncio.to_thread(replay, folder / "recording.json", config)]


def outcomes(recording):
    return {it.assumption: it.outcome for it in verdicts(recording)}


@pytest.mark.parametrize("subject", BUILT_IN)
async def test_every_kind_pays_once_keeps_its_files_and_replays(subject, tmp_path):
    async with BUILT_IN[subject]() as sim:
        recording = await tried(tmp_path, sim)
        [(provider_job_id, _)] = sim.bills
        made = sorted(sim.file_sha256s(provider_job_id))
    assert end_of(recording).reading["state"] == "completed"
    assert sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in tmp_path.glob("files/*")) == made
    needed = {it.assumption: it.outcome for it in verdicts(recording) if it.is_needed}
    assert "did not hold" not in needed.values()
    assert (needed["webhooks arrive, verify and can be read"] == "held") == sim.traits.has_webhooks

    text = (tmp_path / "recording.json").read_text()
    for secret in (sim.api_key, sim.webhook_secret, "PRIVATE KEY", "eyJhbGci"):
        assert secret not in text
    assert not re.search(r"\.1\.[0-9a-f]{32}", text)
    assert await replayed(tmp_path) == []


@pytest.mark.parametrize(
    ("simulator", "faults", "assumption", "cancel"),
    [
        (ReplicateSim, {"echo_webhook": False}, "a prediction echoes the webhook URL", False),
        (ReplicateSim, {"list_has_webhook": False}, "a list item echoes the webhook URL", False),
        (ReplicateSim, {"list_delay_seconds": 600}, "a new job is soon in the list", False),
        (ReplicateSim, {"invalid_webhook": 1}, "webhooks arrive, verify and can be read", False),
        (FalSim, {"silent_ends": ["canceled"]}, "a cancel sends a webhook", True),
        (FalSim, {"fail_next": {"read": [429]}}, "polling is not limited", False),
        (RunpodSim, {"silent_ends": ["canceled"]}, "CANCELLED sends a webhook", True),
    ],
)
async def test_a_verdict_follows_what_the_provider_does(simulator, faults, assumption, cancel, tmp_path):
    impatient = {"proof_grace_seconds": 0.1, "end_grace_seconds": 0.1}
    for changes, timing, outcome in (({}, {}, "held"), (faults, impatient, "did not hold")):
        async with simulator(Faults(list_has_webhook=True)) as sim:
            sim.faults.update(changes)
            timing = timing if "invalid_webhook" not in changes else {}
            recording = await tried(tmp_path, sim, sim.job_input({"hold": cancel}), cancel=cancel, timing=timing)
        assert outcomes(recording)[assumption] == outcome
        assert await replayed(tmp_path) == []


class ErasingRunpod(RunpodSim):
    async def _cancel(self, request):
        reply = await super()._cancel(request)
        self.expire(request.match_info["id"])
        return reply


@pytest.mark.parametrize(("simulator", "outcome"), [(RunpodSim, "held"), (ErasingRunpod, "did not hold")])
async def test_a_late_cancel_comes_only_after_the_files_are_saved(simulator, outcome, tmp_path):
    async with simulator() as sim:
        found = outcomes(await tried(tmp_path, sim))
    assert found["a late cancel leaves the result"] == outcome and len(list(tmp_path.glob("files/*"))) == 1
    assert found["an unknown job gets 404 and a reason"] == "held"


@pytest.mark.parametrize(("is_listed", "outcome"), [(True, "held"), (False, "did not hold")])
async def test_fals_history_is_read_while_the_job_runs(is_listed, outcome, tmp_path):
    async with FalSim(Faults(list_has_unfinished=is_listed)) as sim:
        trying = asyncio.create_task(tried(tmp_path, sim, sim.job_input({"hold": True})))
        await eventually(lambda: any(job.reads > 1 for job in sim.jobs.values()))
        await sim.finish()
        assert outcomes(await trying)["the history lists unfinished requests"] == outcome


def test_the_docs_name_the_same_unverified_assumptions():
    sections = (ROOT / "docs/providers.md").read_text().split("\n## ")[1:]
    listed = {
        section.split("\n")[0].lower(): " ".join(found[1].replace("`", "").split()).rstrip(".").split("; ")
        for section in sections
        if (found := re.search(r"\*\*Unverified:\*\*(.*)", section, re.DOTALL))
    }
    assert listed == {kind: list(checks) for kind, checks in UNVERIFIED.items()}


async def test_a_lost_create_is_not_sent_again(tmp_path):
    async with ReplicateSim(Faults(fail_next={"create": [HANG_UP]})) as sim:
        recording = await tried(tmp_path, sim, webhooks=False)
    assert [step.reading["outcome"] for step in recording.steps] == ["uncertain"] and len(sim.bills) == 1
    assert await replayed(tmp_path) == []


async def test_a_description_is_mended_without_paying_again(tmp_path):
    async with RunwaySim() as sim:
        recording = await tried(tmp_path, sim, reply={"status": "$.state"}, timing={"missing_grace_seconds": 0.3})
    assert end_of(recording) is None and outcomes(recording)["the status call can be read"] == "did not hold"
    assert await replayed(tmp_path) == []
    assert any(it.startswith("reads state as") for it in await replayed(tmp_path, configure(tmp_path, sim)))

    moved = await replayed(tmp_path, configure(tmp_path, sim, status="GET /jobs/{id}", headers={"X-More": "1"}))
    for words in ("differs in the headers x-more", "which was not recorded", "no longer sends GET"):
        assert any(words in detail for detail in moved)
    assert any(
        "another body" in it for it in await replayed(tmp_path, configure(tmp_path, sim, create={"extra": {"a": 1}}))
    )


async def test_files_go_in_and_come_out_and_their_tokens_stay_out(tmp_path):
    (tmp_path / "my photo.png").write_bytes(photo := image("PNG"))
    given = {"images": [{"$file": str(tmp_path / "my photo.png")}]}
    async with FalSim(Faults(private_files="hide")) as fal:
        recording = await tried(tmp_path, fal, given | fal.job_input({"files": 2}), webhooks=False)
    assert fal.uploads[fal.bills[0][1]["images"][0]] == ("my photo.png", photo, "image/png")
    assert outcomes(recording)["every file can be copied"] == "held"
    assert STORAGE_TOKEN not in (tmp_path / "recording.json").read_text() and await replayed(tmp_path) == []

    async with RunpodSim() as runpod:
        await tried(tmp_path, runpod, given | runpod.job_input({"presigned": True}), webhooks=False)
    assert runpod.bills[0][1]["images"][0].startswith("data:image/png;base64,iVBOR")
    assert set(re.findall(r"X-Amz-Signature=([^&\"\\]*)", (tmp_path / "recording.json").read_text())) == {"***"}
    assert await replayed(tmp_path) == []

    row = {"custom_id": "row", "method": "POST", "url": "/v1/responses", "body": {"model": "gpt"}}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    async with OpenAIBatchSim() as openai:
        earlier = await tried(tmp_path, openai, webhooks=False)
        rows = {"endpoint": "/v1/responses", "input_file": {"$file": str(tmp_path / "rows.jsonl")}}
        recording = await tried(tmp_path, openai, rows, webhooks=False)
    assert end_of(recording).reading["state"] == "completed" and await replayed(tmp_path) == []
    assert end_of(earlier).reading["id"] not in (tmp_path / "recording.json").read_text().split('"last_id')[0]


@pytest.mark.parametrize(
    "text",
    [
        '{"access_token": "SECRET", "expires_in": 3}',
        '{"input":{"hfToken":"SECRET"}}',
        '{"url":"https://files.test/a.png?se=1\\u0026sig=ab\\/SECRET"}',
        '{"result":"{\\"url\\":\\"https://files.test/a?X-Goog-Signature=SECRET\\"}"}',
        "grant_type=refresh_token&refresh_token=SECRET",
        "assertion=SECRET&scope=all",
        "https://user:SECRET@files.test/a",
    ],
)
def test_a_secret_is_masked_by_its_name(text):
    masked = Masker(settings_with()).masked(text)
    assert "SECRET" not in masked and "***" in masked and len(masked) >= len(text) - len("ab\\/SEC")


def test_a_token_is_masked_wherever_it_turns_up_and_a_word_is_not():
    masker, token = Masker(settings_with()), "a-token-that-was-handed-out"
    request = Message({"x-key": token, "idempotency-key": "job_1234567890123456-1"})
    reply = Message({}, '{"token":"completed","status":"completed","error":"' + token + ' is wrong"}')
    [exchange] = masker.step(Step("read", exchanges=[Exchange("GET", "/", request, 200, reply)])).exchanges
    assert exchange.request.headers == {"x-key": "***", "idempotency-key": "job_1234567890123456-1"}
    assert json.loads(exchange.reply.body) == {"token": "***", "status": "completed", "error": "*** is wrong"}


@pytest.mark.parametrize(
    ("name", "model", "job_input", "words"),
    [
        ("other", "a/b", "{}", r"no \[providers.other\]. They have: acme"),
        ("acme", "no model", "{}", "A Replicate model is"),
        ("acme", "a/b", "{", "not valid JSON"),
        ("acme", "a/b", "[]", "is a JSON object"),
        ("acme", "a/b", '{"a": {"$asset": "ast_1"}}', "no store"),
        ("acme", "a/b", '{"a": {"$file": "missing.png"}}', "Cannot read the input file missing.png"),
    ],
)
def test_a_mistake_is_found_before_anything_is_paid(name, model, job_input, words, tmp_path):
    (tmp_path / "settings.toml").write_text('[providers.acme]\nkind = "replicate"\napi_key = "r8_test"')
    with pytest.raises(JobrelayError, match=words):
        Plan(name, model, job_input, tmp_path / "settings.toml", webhooks=False)


async def command(folder, *arguments):
    done = await asyncio.to_thread(forks.run, [*JOBRELAY, "providers", *arguments], clean_environment(), folder)
    assert "Traceback" not in done.stderr, done.stderr
    return done


async def test_the_command_asks_pays_prints_and_replays(tmp_path, monkeypatch):
    async with FalSim() as sim:
        prices = {"*": {"per_unit": {"$.usage.billable_units": 0.025}}}
        configure(tmp_path, sim, f"http://127.0.0.1:{(port := free_port())}", prices=prices)
        job_input = {"prompt": "a \x1b[31m fox", "hf_token": "hf_a_secret_of_the_user", "sim": {"files": 2}}
        arguments = ("try", "acme", "--model", sim.model, "--input", json.dumps(job_input), "--out", "fox.json")
        unasked = await command(tmp_path, *arguments)
        assert unasked.returncode == 1 and "0.025 USD for each unit of $.usage.billable_units" in unasked.stderr
        assert sim.calls == [] and not (tmp_path / "fox.json").exists()

        done = await command(tmp_path, *arguments, "--yes", "--headers", "--webhooks", "--port", str(port))
        again = await command(tmp_path, *arguments, "--yes")
    assert (done.returncode, again.returncode, len(sim.bills)) == (0, 1, 1) and "Nothing was sent" in again.stderr
    assert "is completed. Its cost is 0.05 USD." in done.stderr and len(list(tmp_path.glob("fox-files/*.png"))) == 2
    for line in (f"> POST {sim.url}/{sim.model}", "authorization: ***", "= state: completed", "< POST /webhooks/acme/"):
        assert line in done.stdout
    assert re.search(r"^held +the result shows the billable units$", done.stdout, re.MULTILINE)
    printed = done.stdout + done.stderr
    assert sim.api_key not in printed and "hf_a_secret" not in printed and "\x1b" not in printed

    assert (await command(tmp_path, "replay", "fox.json")).returncode == 0
    [example] = [it.text for it in blocks("python") if it.name == "trying-a-provider#the-recording"]
    exec(example, names := {})
    monkeypatch.chdir(tmp_path)
    await asyncio.to_thread(names["test_fal_is_read_as_it_was_recorded"])

    text = (tmp_path / "fox.json").read_text()
    (tmp_path / "fox.json").write_text(text.replace('"x-fal-billable-units": "2"', '"x-fal-billable-units": "3"'))
    changed = await command(tmp_path, "replay", "fox.json")
    assert changed.returncode == 1 and "reads usage as" in changed.stdout


async def test_an_interrupt_cancels_the_job_and_keeps_the_recording(tmp_path):
    async with ReplicateSim() as sim:
        configure(tmp_path, sim)
        arguments = ["try", "acme", "--model", sim.model, "--input", '{"sim": {"hold": true}}', "-y"]
        log = tmp_path / "log"
        line = [*JOBRELAY, "providers", *arguments, "--out", "recording.json"]
        process = await asyncio.to_thread(forks.Fork, line, clean_environment(), tmp_path, log, log)
        await eventually(lambda: any(job.reads for job in sim.jobs.values()))
        process.send_signal(signal.SIGTERM)
        assert await asyncio.to_thread(process.wait) == 1
    assert [job.status for job in sim.jobs.values()] == ["canceled"] and "is canceled" in log.read_text()
    assert await replayed(tmp_path) == []
