"""Replicate's SDK gets a file from a public host that no list names. The host is staged, and nothing leaves."""

import os
import subprocess
import sys
from pathlib import Path

SCENARIO = Path(__file__).with_name("public_host_scenario.py")


def test_run_returns_a_file_from_a_public_host_that_no_list_names(cluster, tmp_path):
    """`cluster` has fetched Kafka and PostgreSQL by now, which cannot be done from inside the namespace."""
    options = ["-q", "--timeout=150", f"--basetemp={tmp_path / 'inside'}", "-p", "no:cacheprovider"]
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.public_host", tmp_path, SCENARIO, *options],
        env={name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")},
        cwd=SCENARIO.parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout + done.stderr
