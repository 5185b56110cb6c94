"""`jobrelay sim` in a process of its own."""

import json
import signal
import subprocess
import sys
import tomllib
from contextlib import contextmanager

import httpx
import pytest

from jobrelay.cli.sim import sim as sim_command
from jobrelay.schemas.errors import JobrelayError
from jobrelay.settings import ProviderSettings
from jobrelay.sim.replicate import ReplicateSim

PROGRAM = "import typer; from jobrelay.cli.sim import sim; typer.run(sim)"


@contextmanager
def running(*options, stop):
    command = [sys.executable, "-c", PROGRAM, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout
        finally:
            process.send_signal(stop)
        assert (process.stderr.read(), process.wait()) == ("", 0)


def test_json_and_faults():
    faults = ["--fault", 'fail_next={"create": [500]}', "--fault", "create_5xx=1"]
    with running("--json", *faults, stop=signal.SIGTERM) as output:
        access = json.loads(output.readline())
        url = access["base_url"] + "/models/acme/painter/predictions"
        with httpx.Client(headers={"Authorization": f"Bearer {access['api_key']}"}) as client:
            assert [client.post(url, json={"input": {}}).status_code for _ in range(2)] == [500, 503]
    assert access.keys() == {"url", "kind", "base_url", "api_key", "webhook_secret", "asset_hosts"}


def test_the_printed_settings_are_valid():
    with running(stop=signal.SIGINT) as output:
        block = tomllib.loads("".join(output.readline() for _ in range(6)))
    assert ProviderSettings(**block["providers"]["replicate"]).asset_hosts == ("127.0.0.1",)


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("mising_webhooks=1", "nearest is 'missing_webhook'"),
        ("missing_webhook=2", "<= 1.*missing_webhook"),
        ("missing_webhook=often", "Expected `float`.*missing_webhook"),
        ("missing_webhook=NaN", "missing_webhook"),
        ("missing_webhook", "NAME=VALUE"),
    ],
)
def test_a_bad_fault_is_named(option, cause):
    with pytest.raises(JobrelayError, match=cause):
        sim_command(fault=[option])


async def test_a_port_in_use_is_named(sim):
    port = httpx.URL(sim.url).port
    with pytest.raises(JobrelayError, match=f"port {port}: Address already in use"):
        await ReplicateSim(port=port).__aenter__()


def test_another_kind_prints_its_own_settings():
    with running("file-cloud", stop=signal.SIGINT) as output:
        account = tomllib.loads("".join(output.readline() for _ in range(6)))["providers"]["file-cloud"]
        assert httpx.get(f"{account['base_url']}/openapi.json").json()["info"]["title"] == "Simulated file cloud"


def test_an_unknown_kind_and_a_webhook_url_that_cannot_work_are_named():
    with pytest.raises(JobrelayError, match=r"'fall'\. Choose from replicate, fal,"):
        sim_command("fall")
    with pytest.raises(JobrelayError, match="takes no --webhook-url"):
        sim_command("fal", webhook_url="http://127.0.0.1:1/")
