"""A plain install is the whole product: no checkout, no test tools and no pins beside it."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.nodes import clean_environment

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]

ROOT = Path(__file__).parent.parent


def run(*command, cwd):
    environment = {name: value for name, value in clean_environment().items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def built_wheel(folder):
    """By way of the source distribution, so that a file missing from either shows."""
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """Of the last commit, so that a file that was never added shows."""
    return f"git+{ROOT.as_uri()}"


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
