"""Programs that conda-forge lacks, unpacked from Debian's packages."""

import fcntl
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from jobrelay.local.fetch import cache_folder

# Nothing is installed, so it can do without the system's lock, which only root may take.
DOWNLOAD_WITH_DEPENDENCIES = [
    *("install", "--download-only", "--reinstall", "--no-install-recommends"),
    *("-o", "Debug::NoLocking=true"),
]


def fetch_debian(name, *packages, with_dependencies=False):
    """The folder that holds their files. It needs no root, and changes nothing in the system.

    `with_dependencies` adds the packages that these need and the system lacks.
    """
    assert shutil.which("apt-get"), f"Install {name}: without apt, the tests cannot fetch it."
    folder = cache_folder() / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock, tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            for part in ("lists/partial", "archives/partial"):
                Path(scratch, part).mkdir(parents=True)
            apt = ["apt-get", "-qq", "-o", f"Dir::State::Lists={scratch}/lists", "-o", f"Dir::Cache={scratch}"]
            download = DOWNLOAD_WITH_DEPENDENCIES if with_dependencies else ["download"]
            for command in (["update"], [*download, *packages]):
                subprocess.run([*apt, *command], check=True, cwd=scratch)
            for package in list(Path(scratch).rglob("*.deb")):
                subprocess.run(["dpkg-deb", "--extract", package, "root"], check=True, cwd=scratch)
            Path(scratch, "root").rename(folder)
    return folder


def library_path(folder):
    """The LD_LIBRARY_PATH for a fetched program. PulseAudio keeps a library in a folder of its own."""
    patterns = ("usr/lib/*-gnu*", "lib/*-gnu*", "usr/lib/*-gnu*/pulseaudio")
    return os.pathsep.join(str(path) for pattern in patterns for path in folder.glob(pattern))
