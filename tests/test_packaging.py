"""`jobrelay` is the whole product and `jobrelay-client` is light, with no checkout, test tools or pins beside them."""

import asyncio
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from jobrelay.client import calls
from tests.support.nodes import clean_environment
from tests.support.relay import MODEL

pytestmark = pytest.mark.timeout(900)

ROOT = Path(__file__).parent.parent
CLIENT = ROOT / "clients/python"
APPLICATION = f"""
import importlib, pkgutil, jobrelay
from jobrelay.client import Client
from jobrelay.client.fake import FakeRelay

for client in (Client(), FakeRelay().client()):
    sketch = client.upload(b"a sketch")
    first = client.submit("replicate", "{MODEL}", {{"image": {{"$asset": sketch.asset_id}}}}, key="first")
    second = {{"image": {{"$after": "$.output[0]"}}}}
    job = client.run("replicate", "{MODEL}", second, key="second", after=first.job_id)
    *_, end = client.live(job.job_id)
    print(end.job.state, client.download(job.output_assets[0], "fox.png").read_bytes()[1:4].decode())
for module in pkgutil.walk_packages(jobrelay.client.__path__, "jobrelay.client."):
    importlib.import_module(module.name)
"""
SUBSCRIBER = """
import sys
from jobrelay.client import Subscriber

with Subscriber(sys.argv[1], "packaging", sys.argv[2]) as events:
    print(next(iter(events)).subject)
"""


def run(*command, cwd, **variables):
    environment = {name: value for name, value in clean_environment().items() if name != "PYTHONPATH"} | variables
    done = subprocess.run(command, cwd=cwd, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def built_wheel(folder, project=ROOT):
    """By way of the source distribution, so that a file missing from either shows."""
    run(sys.executable, "-m", "build", "--outdir", folder, project, cwd=folder)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """Of the last commit, so that a file that was never added shows."""
    return f"git+{ROOT.as_uri()}"


@pytest.mark.long
@pytest.mark.parametrize("source", [built_wheel, git_url])
def test_the_demo_passes_from_an_install_outside_the_checkout(source, tmp_path):
    programs = tmp_path / "venv" / "bin"
    run(sys.executable, "-m", "venv", programs.parent, cwd=tmp_path)
    run(programs / "python", "-m", "pip", "install", "--quiet", source(tmp_path), cwd=tmp_path)

    location = run(programs / "python", "-c", "import jobrelay; print(jobrelay.__file__)", cwd=tmp_path)
    assert Path(location.strip()).is_relative_to(programs.parent)
    report = run(programs / "jobrelay", "demo", cwd=tmp_path)
    assert "\nAudit" in report and "BROKEN" not in report
    shutil.rmtree(programs.parent)  # pytest keeps the folders of its last runs, and this one is large.


def empty_project_with(requirement, folder):
    """The Python of an environment that holds only this, and not even pip."""
    python = folder / "venv/bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", folder / "venv", cwd=folder)
    run(sys.executable, "-m", "pip", "--python", python, "install", "--quiet", requirement, cwd=folder)
    return python


def source_files(package, *folders):
    files = (file for folder in folders for file in (package / folder).rglob("*.py"))
    return {file.relative_to(package): file.read_bytes() for file in files}


async def test_the_client_is_light_and_runs_a_job_from_an_empty_project(tenant, tmp_path):
    python = await asyncio.to_thread(lambda: empty_project_with(built_wheel(tmp_path, CLIENT), tmp_path))
    (installed,) = tmp_path.glob("venv/lib/*/site-packages")
    packages = [it.name for it in installed.glob("*.dist-info")]
    megabytes = sum(it.stat().st_size for it in installed.rglob("*") if it.is_file()) / 1e6
    print(f"{len(packages)} packages, {megabytes:.1f} MB")
    assert len(packages) <= 15 and megabytes <= 20, packages
    assert source_files(installed / "jobrelay", ".") == source_files(ROOT / "jobrelay", "client", "schemas") | {
        Path("__init__.py"): (ROOT / "jobrelay/__init__.py").read_bytes()
    }
    assert (installed / "jobrelay/py.typed").exists()

    access = {"JOBRELAY_URL": tenant.url, "JOBRELAY_API_KEY": tenant.api_key}
    assert await asyncio.to_thread(run, python, "-c", APPLICATION, cwd=tmp_path, **access) == "completed PNG\n" * 2
    assert len((await tenant.client.send(calls.jobs(state="completed"))).items) == 2
    with pytest.raises(AssertionError, match="JobrelayError: Subscriber needs the client's `kafka` extra"):
        run(python, "-c", SUBSCRIBER, tenant.settings.kafka.bootstrap_servers, "completions", cwd=tmp_path)


@pytest.mark.long
async def test_the_clients_kafka_extra_reads_completions(relay, tmp_path):
    requirement = f"jobrelay-client[kafka] @ git+file://localhost{ROOT}#subdirectory=clients/python"
    python = await asyncio.to_thread(empty_project_with, requirement, tmp_path)
    job, where = await relay.run(), (relay.settings.kafka.bootstrap_servers, f"{relay.name}.completions")
    assert await asyncio.to_thread(run, python, "-c", SUBSCRIBER, *where, cwd=tmp_path) == f"{job.job_id}\n"


def test_the_client_has_the_products_version_and_a_part_of_its_requirements():
    product, client = (tomllib.loads((it / "pyproject.toml").read_text())["project"] for it in (ROOT, CLIENT))
    assert (client["version"], client["requires-python"]) == (product["version"], product["requires-python"])
    assert {*client["dependencies"], *client["optional-dependencies"]["kafka"]} < set(product["dependencies"])
