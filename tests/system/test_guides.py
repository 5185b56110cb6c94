"""The `sh` and `python` blocks of the README and the guides, run as they are printed."""

import asyncio
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from jobrelay.sim.fal import FalSim
from tests.support.nodes import clean_environment
from tests.support.pages import ROOT, blocks
from tests.support.waiting import eventually

BLOCKS = {block.name: block for block in blocks("sh", "python")}
FIRST_STEPS = ["README#run-a-job", "README#run-a-job/2", "routes#routes-fallbacks-and-shadows"]
APPLICATION = ["build-an-application#1-take-an-order", "build-an-application#2-show-the-result"]
# In the order in which they run.
THE_REST = """
    jobs#jobs jobs#many-jobs-from-a-file jobs#versions jobs#chained-jobs jobs#the-review-queue jobs#account-limits
    jobs#reviews-in-bulk
    jobs#adoption api#create-a-job files#serving files#signed-links
    python-client#run-a-job python-client#run-a-job/2 python-client#unit-tests
    browser#ready-links browser#tokens
    files#input-files files#input-files/2 subscribing#kafka subscribing#the-secret subscribing#server-sent-events
    subscribing#send-callbacks-again subscribing#send-callbacks-again/2
    operations#keys replay#replay replay#correct-misread-ends
    replay#export-and-import replay#past-completions-for-a-new-subscriber
    replay#publish-completions-again replay#dead-letters replay#unmatched-events
    guarantees#check-an-installation-jobrelay-audit troubleshooting#start-with-doctor
    first-webhook#3-check-the-path-before-you-pay first-webhook#4-run-a-job routes#compare
    migrate-from-replicate#3-shadow adapters#the-class simulator#in-a-python-test simulator#simulating-another-provider
    operate#1-start-it operate#2-give-out-keys operate#4-keep-it-running
    groups#groups costs#reports costs#budgets
    files#erasure
""".split()  # noqa: SIM905
# `test_runbooks.py` runs each after its event.
RUNBOOKS = [
    f"troubleshooting#{it}"
    for it in """
        postgresql-failed-over the-primary-is-read-only kafka-was-replaced subscribers-are-blocked a-provider-is-down
        a-process-is-cut-off the-store-is-down the-store-is-down/2
    """.split()  # noqa: SIM905
]
# `test_webhook_endpoint.py` follows that guide.
ENDPOINT = [
    f"webhook-endpoint#{it}"
    for it in "try-it try-it/2 tenants-and-users lost-webhooks a-receiver-by-itself".split()  # noqa: SIM905
]
NOT_RUN = {
    "trying-a-provider#trying-a-real-provider": "calls the real fal; test_try.py runs both commands",
    "trying-a-provider#the-recording": "needs a recording; test_try.py runs it",
    "subscribing#check-a-callback": "is part of a web handler; test_billing_subscriber.py runs it",
    "subscribing#handle-each-event-once": "needs the subscriber's database; test_billing_subscriber.py runs it",
    "README#jobrelay": "runs these tests",
    "adapters#writing-an-adapter": "installs a package; test_conformance.py runs that plugin",
    "deployment#first-start": "serves on the default port",
    "deployment#hanging-transactions": "names a broker; test_hanging_transactions.py runs that command",
    "deployment#kubernetes": "needs a cluster; test_chart.py installs the chart",
    "deployment#tls-and-sasl": "names a broker with TLS",
    "facade#the-replicate-facade": "names a public host",
    "first-webhook#1-open-a-tunnel": "opens a tunnel",
    "first-webhook#2-start-jobrelay": "calls the real Replicate",
    "http-providers#file-apis": "is a second installation; test_file_apis.py runs its settings and script",
    "operations#on-one-machine-dev": "is a second installation, on the default port",
    "operations#roles": "serves on fixed ports",
    "operations#compose": "needs Docker",
    "simulator#simulators": "serves on a fixed port",
}
# A reader notices an HTTP error, and says yes when asked.
READER = """
curl() { command curl --silent --fail-with-body "$@"; }
jobrelay() { command jobrelay "$@" <<< y; }
"""
# Too few jobs run here for a verdict, which `compare` reports with 1.
NO_VERDICT = ("routes#compare", "migrate-from-replicate#3-shadow")


def test_every_block_is_run_or_has_a_reason_not_to_be():
    assert sorted(BLOCKS) == sorted([*FIRST_STEPS, *APPLICATION, *THE_REST, *RUNBOOKS, *ENDPOINT, *NOT_RUN])


@pytest.fixture
async def installation(idle_relay):
    """With the guides' own routes, and a simulator behind each account that they name."""
    settings = {block.name: block.text for block in blocks("toml")}
    names = ("routes#routes-fallbacks-and-shadows", "routes#shadows", "migrate-from-replicate#3-shadow/2")
    idle_relay.use_file("".join(settings[name] for name in (*names, "build-an-application#build-an-application")))
    await idle_relay.add_account("fal", FalSim(run_seconds=0.02))
    await idle_relay.start()
    (idle_relay.folder / ".jobrelay").mkdir()
    (idle_relay.folder / ".jobrelay/env").touch()  # Its variables are set already.
    return idle_relay


def command_for(block):
    if block.language == "sh":
        # The installation stands in for the first two shells, and a reader puts an id in place of JOB.
        text = re.sub(r"^jobrelay (sim|dev) .*", "", block.text, flags=re.MULTILINE).replace(" JOB ", ' "$JOB" ')
        text = text.replace("dead-letters retry", "dead-letters retry || [ $? = 1 ]")  # The one here stays dead.
        return ["bash", "-euc", READER + text]
    if block.name == "subscribing#kafka":  # It would listen for ever, under the default prefix.
        prefix = 'group="thumbnails", topic=os.environ["JOBRELAY_KAFKA__TOPIC_PREFIX"] + ".completions"'
        return [sys.executable, "-c", block.text.replace('group="thumbnails"', prefix) + "        break"]
    if block.text.count("\nasync with"):
        indented = "".join(f"    {line}\n" for line in block.text.splitlines())
        return [sys.executable, "-c", f"import asyncio\nasync def main():\n{indented}asyncio.run(main())"]
    return [sys.executable, "-c", block.text]


async def run(relay, name, **variables):
    access = {"JOBRELAY_URL": relay.url, "JOBRELAY_API_KEY": relay.api_key}
    path = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = await asyncio.to_thread(
        subprocess.run,
        command_for(BLOCKS[name]),
        env=clean_environment() | relay.variables | access | path | variables,
        cwd=relay.folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=120,
    )
    if name in NO_VERDICT:
        assert (done.returncode, done.stderr) == (1, "The comparison has not passed.\n"), done.stdout + done.stderr
    else:
        assert done.returncode == 0, f"{name}\n{done.stdout}{done.stderr}"
    return done.stdout


async def test_the_first_steps_work(installation):
    shell, _, routed = await asyncio.gather(*(run(installation, name) for name in FIRST_STEPS))
    assert "completed" in shell and "completed" in routed
    assert (installation.folder / "fox.png").read_bytes().startswith(b"\x89PNG")

    orders, results = [(await run(installation, name)).splitlines() for name in APPLICATION]
    assert orders[0] == orders[1] and orders[3] == "maya-3 budget_exceeded"
    assert [("/v1/links/" in line, line.split()[1]) for line in results] == [(True, "0.25")] * 2


@pytest.mark.long
@pytest.mark.timeout(600)
async def test_the_guides_work(with_fsync, installation):
    relay = installation
    (relay.folder / "sketch.png").write_bytes((ROOT / "docs/images/console.png").read_bytes())
    relay.sim.faults.update({"lost_create_reply": 1, "missing_webhook": 1, "echo_webhook": False})
    await relay.submit()
    review, (billed,) = await relay.review("no_proof"), relay.sim.predictions
    relay.sim.predictions[billed].webhook = None  # Otherwise the search would find it, and close the review.
    relay.sim.faults.update({"lost_create_reply": 0, "missing_webhook": 0, "echo_webhook": True})
    job = await relay.run()
    await relay.post_webhook({"no": "prediction"})
    await eventually(lambda: relay.sql("SELECT id FROM dead_letters"))
    await relay.new_key("leaver")
    ((key_id,),) = await relay.sql("SELECT key_id FROM api_keys WHERE tenant = 'leaver'")
    known = {"JOB": job.job_id, "ASSET": job.output_assets[0].asset_id, "REVIEW": review.review_id, "KEY_ID": key_id}

    for name in THE_REST:
        prediction = await relay.foreign_prediction() if name == "jobs#adoption" else billed
        await run(relay, name, PREDICTION=prediction, **known)
