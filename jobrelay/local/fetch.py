"""Programs that are fetched once into a cache folder and then need no network."""

import fcntl
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import platformdirs

from jobrelay.local.server import Report, report_nothing
from jobrelay.schemas.errors import JobrelayError


def cache_folder(for_all_users: bool = False) -> Path:
    if for_all_users:
        return platformdirs.site_cache_path("jobrelay")
    return platformdirs.user_cache_path("jobrelay")


def fetch_conda(spec: str, report: Report = report_nothing, for_all_users: bool = False) -> Path:
    """The prefix that holds a conda-forge package, such as `openjdk=21`, and all that it needs."""
    folder = cache_folder(for_all_users) / re.sub(r"[^\w.]+", "-", spec)
    return _fetch_once("conda", spec, folder, report)


def fetch_jars(name: str, coordinates: str, report: Report = report_nothing) -> Path:
    """The folder that holds the jars of Maven artifacts, joined by `+`, and all that they need."""
    return _fetch_once("jars", coordinates, cache_folder() / name, report)


def _fetch_once(kind: str, spec: str, folder: Path, report: Report) -> Path:
    # A conda prefix cannot be renamed into place, so this file shows that the download finished.
    marker = folder / ".complete"
    if marker.exists():
        return folder
    if not folder.parent.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        folder.parent.chmod(0o755)  # The umask must not apply, because root runs PostgreSQL as another user.
    with folder.with_name(f"{folder.name}.lock").open("w") as lock:
        report(f"Fetching {folder.name} into {folder.parent} (first use only)")
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not marker.exists():
            if folder.exists():
                shutil.rmtree(folder)
            _download(kind, spec, folder, lock.fileno())
            os.sync()
            marker.touch()
    return folder


def _download(kind: str, spec: str, folder: Path, lock: int) -> None:
    # The download has its own process, so Ctrl-C ends it at once. It shares the lock, because it may outlive us.
    download = subprocess.run(
        [sys.executable, "-P", "-m", "jobrelay.local.download", kind, spec, folder],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        pass_fds=[lock],
        umask=0o022,
    )
    if download.returncode != 0:
        raise JobrelayError(
            f"Could not fetch {folder.name}, which needs the network once: {download.stderr.strip()[-1000:]}"
        )
