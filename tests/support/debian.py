"""Programs that conda-forge lacks, unpacked from Debian's packages."""

import fcntl
import shutil
import subprocess
import tempfile
from pathlib import Path

from jobrelay.local.fetch import cache_folder


def fetch_debian(name, *packages):
    """The folder that holds their files. It needs no root, and changes nothing in the system."""
    assert shutil.which("apt-get"), f"Install {name}: without apt, the tests cannot fetch it."
    folder = cache_folder() / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_suffix(".lock").open("w") as lock, tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            Path(scratch, "lists/partial").mkdir(parents=True)
            apt = ["apt-get", "-qq", "-o", f"Dir::State::Lists={scratch}/lists", "-o", f"Dir::Cache={scratch}"]
            for command in (["update"], ["download", *packages]):
                subprocess.run([*apt, *command], check=True, cwd=scratch)
            for package in Path(scratch).glob("*.deb"):
                subprocess.run(["dpkg-deb", "--extract", package, "root"], check=True, cwd=scratch)
            Path(scratch, "root").rename(folder)
    return folder
