"""uvicorn at its fastest, for the peers that run on it."""

from pathlib import Path

from bench.processes import Command
from jobrelay.local.ports import LOOPBACK

FAST = ("--loop", "uvloop", "--http", "httptools", "--no-access-log", "--no-proxy-headers", "--no-server-header")


def uvicorn_command(python: Path, app: str, port: int) -> Command:
    return [python, "-m", "uvicorn", app, "--host", LOOPBACK, "--port", port, "--timeout-keep-alive", 75, *FAST]
