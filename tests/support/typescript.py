"""Builds and runs the TypeScript client. As a program, it generates the client's types."""

import fcntl
import json
import subprocess
import sys
from pathlib import Path

from jobrelay.api.app import routed_app
from tests.support.javascript import with_node

ROOT = Path(__file__).parents[2]
CLIENT = ROOT / "clients" / "typescript"
TYPES = CLIENT / "src" / "generated.ts"


def run(*command, cwd=CLIENT, stdin="", **variables):
    """What a command prints. It has Node on its path, and must succeed."""
    done = subprocess.run(command, cwd=cwd, env=with_node() | variables, input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def make(target):
    """Bring a target of the Makefile up to date, with this Python. Tests in other processes wait their turn."""
    with (ROOT / "Makefile").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        run("make", "--old-file=.venv/product", f"BIN={Path(sys.executable).parent}", target, cwd=ROOT)


def generated_types():
    """With no option, so that the document is known to suit anyone who runs the generator on it."""
    return run(CLIENT / "node_modules/.bin/openapi-typescript", stdin=json.dumps(routed_app().openapi()))


if __name__ == "__main__":
    TYPES.write_text(generated_types())
