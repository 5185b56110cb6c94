"""`jobrelay dev` and `jobrelay demo`, driven as a person at a terminal drives them. Starts are slow, so few."""

import asyncio
import hashlib
import json
import os
import re
import shlex
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from jobrelay.local.child import is_alive
from jobrelay.local.ports import free_port, is_listening
from jobrelay.sim.replicate import ReplicateSim
from tests.support.nodes import JOBRELAY, clean_environment
from tests.support.waiting import eventually

pytestmark = pytest.mark.timeout(600)  # The first start on a machine fetches the servers.

SUBMIT = ("jobs", "submit", "--provider", "replicate", "--model", "acme/painter", "--json")


class Terminal:
    """One command in the foreground of a shell of its own, which may first source an `env` file."""

    def __init__(self, folder, arguments, variables, sourced):
        command = f"exec {shlex.join([*JOBRELAY, *map(str, arguments)])}"
        self._stdout, self._stderr = (folder / f"{id(self)}.{name}" for name in ("out", "err"))
        self.family = set()
        with self._stdout.open("w") as stdout, self._stderr.open("w") as stderr:
            self.child = subprocess.Popen(
                f". {shlex.quote(str(sourced))} && {command}" if sourced else command,
                shell=True,
                cwd=folder,
                env=clean_environment() | {"TMPDIR": str(folder)} | variables,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
                # A test run in the background inherits an ignored Ctrl-C.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    @property
    def stdout(self):
        return self._stdout.read_text()

    @property
    def stderr(self):
        return self._stderr.read_text()

    def _has_ended(self):
        if self.child.poll() is None:
            with suppress(psutil.NoSuchProcess):
                self.family |= set(psutil.Process(self.child.pid).children(recursive=True))
        return self.child.returncode is not None

    async def says(self, text):
        await eventually(lambda: self._has_ended() or text in self.stderr, 500)
        assert not self._has_ended(), self.stdout + self.stderr
        return self

    async def ends(self, *codes):
        await eventually(self._has_ended, 500)
        assert self.child.returncode in codes and "Traceback" not in self.stderr, self.stdout + self.stderr
        return self

    async def interrupt(self, number=signal.SIGINT, codes=(0,)):
        """A terminal signals the whole foreground group. Nothing may be left afterwards."""
        assert not self._has_ended()
        os.killpg(self.child.pid, number)
        await self.ends(*codes)
        assert self.survivors() == []

    def survivors(self):
        return [process for process in self.family if is_alive(process)]

    def close(self):
        self._has_ended()
        self.child.kill()
        self.child.wait()
        for process in self.survivors():
            with suppress(psutil.NoSuchProcess):
                process.kill()


class Desk:
    """An empty folder with no settings file, and a simulated Replicate."""

    def __init__(self, folder, sim):
        self.folder, self.sim, self.terminals = folder, sim, []
        self.data = folder / "my data's folder"
        self.env_file = self.data / "env"

    def open(self, *arguments, sourced=None, **variables):
        self.terminals.append(Terminal(self.folder, arguments, variables, sourced))
        return self.terminals[-1]

    def dev(self, port=0, **options):
        token_only = {
            "REPLICATE_API_TOKEN": self.sim.api_key,
            "JOBRELAY_PROVIDERS__REPLICATE__BASE_URL": self.sim.base_url,
            "JOBRELAY_PROVIDERS__REPLICATE__ASSET_HOSTS": "127.0.0.1",
        }
        return self.open("dev", "--dir", self.data, "--port", port, **token_only, **options)

    async def run(self, *arguments):
        done = await self.open(*arguments, sourced=self.env_file).ends(0)
        return [json.loads(line) for line in done.stdout.splitlines()]

    async def job(self, key, *options, **script):
        job_input = json.dumps({"prompt": key, "sim": script})
        return (await self.run(*SUBMIT, "--key", key, "--input", job_input, *options))[0]

    def exported(self):
        return dict(word.split("=", 1) for word in shlex.split(self.env_file.read_text()) if word != "export")

    def holds_the_file_of(self, job):
        (asset,) = job["output_assets"]
        return hashlib.sha256((self.data / "store" / asset["key"]).read_bytes()).hexdigest() == asset["sha256"]


@pytest.fixture
async def desk(tmp_path):
    async with ReplicateSim() as sim:
        desk = Desk(tmp_path, sim)
        yield desk
        for terminal in desk.terminals:
            terminal.close()


@pytest.mark.faults
async def test_dev_serves_by_polling_stops_on_ctrl_c_and_comes_back_with_its_data_and_webhooks(desk):
    dev = await desk.dev().says("jobrelay is ready")
    first = desk.exported()
    assert "replicate (polling" in dev.stderr and desk.env_file.stat().st_mode & 0o777 == 0o600
    assert {"JOBRELAY_URL", "JOBRELAY_DATABASE__URL", "JOBRELAY_KAFKA__BOOTSTRAP_SERVERS"} <= set(first)
    assert "http://localhost:*" in first["JOBRELAY_SERVER__CORS_ORIGINS"]
    for secret in ("JOBRELAY_API_KEY", "JOBRELAY_SECRET_KEY", "REPLICATE_API_TOKEN"):
        assert first[secret] not in dev.stdout + dev.stderr

    intruder, joined_port = desk.dev(), free_port()
    joined = await desk.open("serve", "--port", joined_port, sourced=desk.env_file).says("Listening on")
    assert "in use by another jobrelay" in (await intruder.ends(1)).stderr and desk.exported() == first
    polled = await desk.job("polled", "--wait")
    assert desk.holds_the_file_of(polled) and desk.sim.deliveries == []
    through_joined = {"JOBRELAY_URL": f"http://127.0.0.1:{joined_port}", "JOBRELAY_API_KEY": first["JOBRELAY_API_KEY"]}
    assert json.loads((await desk.open("jobs", "list", "--json", **through_joined).ends(0)).stdout) == polled
    await joined.interrupt()

    earlier_env = desk.folder / "earlier env"
    earlier_env.write_text(desk.env_file.read_text())
    assert {"java", "postgres"} <= {process.name() for process in dev.survivors()}
    await dev.interrupt()
    assert not desk.env_file.exists() and not is_listening(int(first["JOBRELAY_URL"].rpartition(":")[2]))

    # Moved, and started from a shell that still holds the earlier run's variables.
    desk.data = desk.data.rename(desk.folder / "moved")
    desk.env_file, port = desk.data / "env", free_port()
    dev = desk.dev(port, sourced=earlier_env, JOBRELAY_PUBLIC_URL=f"http://127.0.0.1:{port}")
    assert "replicate (webhooks to" in (await dev.says("jobrelay is ready")).stderr
    assert desk.exported()["JOBRELAY_API_KEY"] == first["JOBRELAY_API_KEY"]
    again, hooked = await asyncio.gather(desk.job("polled"), desk.job("hooked", "--wait"))
    assert again["job_id"] == polled["job_id"] and desk.holds_the_file_of(again) and desk.holds_the_file_of(hooked)
    # A broker that has only just started may be too slow for a webhook, which then comes again.
    assert await eventually(lambda: {status for *_, status in desk.sim.deliveries} - {503}) == {200}
    assert len(desk.sim.bills) == 2 and "being checked" not in dev.stderr
    await dev.interrupt(signal.SIGTERM)


@pytest.mark.parametrize(
    ("variables", "cause"),
    [({"JOBRELAY_KAFKA__PARTITONS": "2"}, "Did you mean partitions?"), ({}, "Cannot listen")],
    ids=["a typo", "a taken port"],
)
async def test_dev_names_a_mistake_before_it_starts_any_server(desk, variables, cause):
    dev = await desk.dev(desk.sim.url.rpartition(":")[2], **variables).ends(1)
    assert cause in dev.stderr and not desk.data.exists()


@pytest.mark.long
@pytest.mark.parametrize("servers_too", [False, True], ids=["jobrelay alone", "servers too"])
async def test_a_start_after_a_hard_kill_ends_the_open_job(desk, servers_too):
    killed = await desk.dev().says("jobrelay is ready")
    ended, held = await desk.job("ended", "--wait"), await desk.job("held", hold=True)

    async def is_at_the_provider():
        return (await desk.run("jobs", "show", held["job_id"], "--json"))[0]["provider_job_id"]

    await eventually(is_at_the_provider)
    killed.child.kill()
    await killed.ends(-signal.SIGKILL)
    if servers_too:
        killed.close()
    await desk.sim.finish()

    dev = await desk.dev().says("jobrelay is ready")
    assert killed.survivors() == [] and ("left behind" in dev.stderr) != servers_too
    assert "being checked" not in dev.stderr
    assert desk.holds_the_file_of(await desk.job("held", "--wait", hold=True)) and len(desk.sim.bills) == 2

    async def announced():
        events = await desk.run("tail", "--no-follow", "--json")
        return len(events) >= 2 and sorted(event["subject"] for event in events)

    assert await eventually(announced, 60) == [ended["job_id"], held["job_id"]]
    await dev.interrupt(signal.SIGHUP)


@pytest.mark.long
async def test_ctrl_c_during_the_first_start_leaves_nothing_running_and_spoils_nothing(desk):
    for moment in ("Starting Kafka", "Starting PostgreSQL"):
        await (await desk.dev().says(moment)).interrupt(codes=(1, 130))
    dev = await desk.dev().says("jobrelay is ready")
    assert desk.holds_the_file_of(await desk.job("first", "--wait"))
    await dev.interrupt()


def audit_verdicts(demo):
    return {line.split()[0] for line in demo.stdout.partition("\nAudit")[2].splitlines()[1:]}


async def test_the_demo_passes_and_keep_leaves_it_running_until_ctrl_c(desk):
    demo = await desk.open("demo", "--jobs", 25, "--keep").says("jobrelay jobs list")
    assert audit_verdicts(demo) == {"ok"} and "24 jobs through an outage, 24 bills" in demo.stdout, demo.stdout
    assert re.search(r"fal +fal-ai/flux/schnell +\d+ +0\.\d+ USD", demo.stdout)
    desk.env_file = Path(shlex.split(re.search(r"^ +\. (.+)", demo.stderr, re.MULTILINE)[1])[0])
    assert len(await desk.run("jobs", "list", "--json")) >= 28 and "/console/enter?token=" in demo.stderr
    await demo.interrupt()
    assert not desk.env_file.parent.exists()


@pytest.mark.long
async def test_what_keep_stages_outlasts_an_outage_that_heals(desk):
    demo = await desk.open("demo", "--jobs", 1, "--keep").says("jobrelay jobs list")
    desk.env_file = next(desk.folder.glob("jobrelay-demo-*/env"))

    async def replicate_is(status):
        await asyncio.sleep(1)
        return (await desk.run("providers", "list", "--json"))[0]["status"] == status

    async def staged_reviews():
        reviews = await desk.run("review", "list", "--json")
        return len(reviews) == 2 and reviews

    for status in ("held", "active"):
        await eventually(lambda status=status: replicate_is(status), 300)
    review, _ = await eventually(staged_reviews, 60)
    (event,) = await desk.run("unmatched", "list", "--json")
    bind = ("review", "resolve", review["review_id"], "--action", "bind", "--reason", "seen", "--json")
    await desk.run(*bind, "--provider-job-id", review["candidates"][0]["provider_job_id"])
    adopt = ("jobs", "submit", "--provider", "replicate", "--key", "adopted", "--wait", "--json")
    (adopted,) = await desk.run(*adopt, "--provider-job-id", event["provider_job_id"])
    (bound,) = await desk.run("jobs", "poll", review["job_id"], "--wait", "--json")
    assert [(job["state"], len(job["output_assets"])) for job in (adopted, bound)] == [("completed", 1)] * 2
    await demo.interrupt()


@pytest.mark.long
async def test_the_demo_ignores_the_callers_settings_and_cleans_up(desk):
    (desk.folder / "jobrelay.toml").write_text("not even TOML")
    demo = await desk.open("demo", "--seed", 7, JOBRELAY_LOG_LEVEL="mistyped").ends(0)
    assert audit_verdicts(demo) == {"ok"} and demo.survivors() == [] and not list(desk.folder.glob("jobrelay-demo-*"))


@pytest.mark.long
async def test_dev_starts_in_a_shell_that_joined_a_demo(desk):
    demo = await desk.open("demo", "--jobs", 1, "--keep").says("jobrelay jobs list")
    demo_env = desk.folder / "demo env"
    demo_env.write_text(next(desk.folder.glob("jobrelay-demo-*/env")).read_text())
    await demo.interrupt()
    dev = await desk.dev(sourced=demo_env).says("jobrelay is ready")
    assert desk.holds_the_file_of(await desk.job("after the demo", "--wait"))
    await dev.interrupt()
