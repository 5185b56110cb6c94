import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from jobrelay.adapters import CallFailed, fal
from jobrelay.conformance.subjects import BUILT_IN, find_subject
from jobrelay.conformance.suite import CHECKS, Suite
from jobrelay.schemas.errors import JobrelayError
from jobrelay.sim.fal import FalSim
from tests.support.nodes import JOBRELAY, clean_environment

EXAMPLE = Path(__file__).parents[2] / "examples/acme_plugin"
WITH_WEBHOOKS = {"duplicates", "reordering", "lost_webhooks", "lost_create"}
WITH_TEXT = {"links_in_answers", "text_like_a_file"}
WITH_DOWNLOADS = {"presigned_links", "file_names", "one_file_gone", "files_missing_at_first", "trickling_download"}
UNSIGNED = {"signatures", *WITH_TEXT}
POLLED = {"unsigned_webhooks", *UNSIGNED, *WITH_WEBHOOKS}
NOT_APPLICABLE = {
    "replicate": {"unsigned_webhooks"},
    "replicate-training": {"unsigned_webhooks", "one_file_gone", *WITH_TEXT},
    "fal": {"unsigned_webhooks"},
    "openai": {"unsigned_webhooks", "presigned_links"},
    "openai-batch": {"unsigned_webhooks", "presigned_links", "file_names", "one_file_gone", *WITH_TEXT},
    "runpod": {"signatures"},
    "cog": {"signatures", "failing_reads", "expired_files", "job_missing_at_first", *WITH_DOWNLOADS},
    "runway": POLLED,
    "bfl": {"cancel", "one_file_gone", *POLLED},
    "gemini": {"cancel", "presigned_links", "file_names", *POLLED},
    "vertex": {"cancel", *WITH_DOWNLOADS, *POLLED},
    "anthropic": {"presigned_links", "file_names", "one_file_gone", *POLLED},
    "luma": {"cancel", "one_file_gone", *UNSIGNED},
    "kling": {"cancel", *UNSIGNED},
    "elevenlabs": {"cancel", "presigned_links", "file_names", "one_file_gone", *POLLED},
    "assemblyai": {"cancel", "expired_files", *WITH_DOWNLOADS, *UNSIGNED},
}


def failures_in(results):
    return {it.check: it.detail for it in results if it.outcome == "failed"}


async def results_of(relay, subject):
    async with Suite(subject) as suite:
        relay.use_file(suite.settings_file())
        # The suite's own grace for a missing file is longer than that of the quick settings.
        relay.configure({"timing.missing_grace_seconds": None})
        await relay.start()
        results = await suite.run(relay.settings, relay.client)
        await relay.stop_all()
    return results


# These share their simulator and their adapter with gemini and kling, which every run checks.
LONG = ("vertex", "anthropic", "luma", "elevenlabs", "assemblyai")


@pytest.mark.parametrize("name", [pytest.param(it, marks=pytest.mark.long if it in LONG else ()) for it in BUILT_IN])
async def test_every_built_in_kind_and_preset_conforms_and_its_log_replays_alike(idle_relay, name):
    relay = idle_relay
    results = await results_of(relay, BUILT_IN[name])
    assert failures_in(results) == {}
    assert {it.check for it in results if it.outcome == "not_applicable" and it.detail} == NOT_APPLICABLE[name]
    assert (await relay.command("replay", "--json")).stdout == ""


# The other answer, wherever a provider's documents leave one open.
OTHERWISE = {
    "cancel_finished_status": 409,
    "silent_ends": ["canceled"],
    "retry_keeps_timestamp": True,
    "other_error_bodies": True,
    "echo_webhook": False,
    "padded_keys": True,
    "null_payload": True,
    "null_urls": True,
    "status_has_error": False,
    "queued_cancel_is_requested": True,
    "cancel_always_says_canceled": True,
    "list_oldest_first": True,
    "error_as_503": False,
    "read_delay_seconds": 0.2,
    "expired_is_gone": True,
    "canceled_is_gone": True,
    "canceled_with_one_l": True,
    "range_requests": False,
}


@pytest.mark.long
@pytest.mark.parametrize("name", sorted(set(BUILT_IN) - {"cog"}))
async def test_they_conform_whichever_way_an_unverified_point_falls(idle_relay, name):
    def subject(faults):
        faults.update(OTHERWISE)
        return BUILT_IN[name](faults)

    assert failures_in(await results_of(idle_relay, subject)) == {}


async def test_a_careless_adapter_fails_where_it_is_careless(idle_relay, monkeypatch):
    relay, create = idle_relay, fal.FalAdapter.create

    async def trusting(self, headers, body, has_token=False):
        pass

    async def retrying(self, order):
        try:
            return await create(self, order)
        except CallFailed:
            return await create(self, order)

    monkeypatch.setattr(fal.FalAdapter, "verify", trusting)
    monkeypatch.setattr(fal.FalAdapter, "create", retrying)
    monkeypatch.setitem(fal.STATES, "daydreaming", "failed")
    results = await results_of(relay, FalSim)
    assert set(failures_in(results)) == {
        "signatures",
        "lost_create",
        "lost_create_in_silence",
        "throttled_create",
        "refused_request",
        "unknown_statuses_and_fields",
    }


@pytest.fixture
def with_plugin(tmp_path):
    """Runs the command where the example plugin is installed, as pip installs it."""
    source, site = shutil.copytree(EXAMPLE, tmp_path / "source"), tmp_path / "site"
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site, source]
    subprocess.run(pip, check=True, capture_output=True)
    variables = clean_environment() | {"PYTHONPATH": os.pathsep.join([str(site), str(EXAMPLE.parents[1])])}

    def run(*arguments):
        return subprocess.run(
            [*JOBRELAY, "conformance", *arguments], env=variables, cwd=tmp_path, capture_output=True, text=True
        )

    return run, site


def test_the_example_plugin_is_found_through_its_entry_point_and_conforms(with_plugin):
    run, _ = with_plugin
    done = run("jobrelay_acme.simulator:AcmeSim", "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    outcomes = {result["check"]: result["outcome"] for result in map(json.loads, done.stdout.splitlines())}
    assert outcomes == dict.fromkeys([*CHECKS, "announced_once"], "passed") | {"signatures": "not_applicable"}


@pytest.mark.long
def test_the_command_exits_with_1_for_a_plugin_that_believes_unsigned_webhooks(with_plugin):
    run, site = with_plugin
    adapter = site / "jobrelay_acme/adapter.py"
    adapter.write_text(adapter.read_text().replace("webhooks_are_hints=True", "webhooks_are_hints=False"))
    done = run("jobrelay_acme.simulator:AcmeSim")
    assert done.returncode == 1 and re.search(r"unsigned_webhooks +failed", done.stdout) and "1 failed" in done.stderr


@pytest.mark.parametrize(
    ("name", "complaint"),
    [("sora", "nor one of: anthropic"), ("absent:Sim", "does not load"), ("json:loads", "subclass")],
)
def test_a_wrong_subject_is_named(name, complaint):
    with pytest.raises(JobrelayError, match=complaint):
        find_subject(name)
