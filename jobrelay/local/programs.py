"""Finds a suitable installed Java or PostgreSQL, or else fetches one."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from jobrelay.ledger.server_facts import POSTGRES_OLDEST
from jobrelay.local.child import Command
from jobrelay.local.fetch import fetch_conda
from jobrelay.local.server import Report

JAVA_OLDEST = 17
JAVA_FETCHED = 21
POSTGRES_FETCHED = 17

# Debian, Red Hat and Homebrew keep the server's programs off PATH.
POSTGRES_FOLDERS = ("usr/lib/postgresql/*/bin", "usr/pgsql-*/bin", "opt/homebrew/opt/postgresql@*/bin")


def find_java(report: Report) -> Path:
    home = os.environ.get("JAVA_HOME")
    for java in filter(None, [home and f"{home}/bin/java", shutil.which("java")]):
        if _major_version([java, "-version"], r'version "(\d+)', {}) >= JAVA_OLDEST:
            return Path(java).absolute()
    return fetch_conda(f"openjdk={JAVA_FETCHED}", report) / "lib/jvm/bin/java"


def find_postgres(major: int | None, account: Mapping[str, Any], report: Report) -> Path:
    """A folder of PostgreSQL programs, of this major version if one is given.

    `account` holds the `subprocess` options of the other user who must be able to run them, if any.
    """
    for folder in _installed_postgres_folders():
        found = _major_version([folder / "postgres", "--version"], r"\(PostgreSQL\) (\d+)", account)
        if found >= POSTGRES_OLDEST and major in (None, found):
            return folder
    # Root's own cache folder is closed to the user that runs the server.
    return fetch_conda(f"postgresql={major or POSTGRES_FETCHED}", report, for_all_users=bool(account)) / "bin"


def _installed_postgres_folders() -> Iterator[Path]:
    if on_path := shutil.which("postgres"):
        yield Path(on_path).resolve().parent
    for pattern in POSTGRES_FOLDERS:
        yield from sorted(Path("/").glob(pattern), reverse=True)


def _major_version(command: Command, pattern: str, account: Mapping[str, Any]) -> int:
    """Return a program's major version, or 0 if it does not run."""
    try:
        result = subprocess.run(command, capture_output=True, text=True, cwd="/", **account)
    except OSError:
        return 0
    match = re.search(pattern, result.stdout + result.stderr)
    return int(match[1]) if match else 0
