"""Virtual environments for packages that cannot share the project's own. Each is made once, in the user's cache."""

import fcntl
import hashlib
import subprocess
import sys
import venv
from pathlib import Path

from jobrelay.local.fetch import cache_folder


def environment(name: str, *requirements: str) -> Path:
    """The `bin` folder of an environment that holds the pinned requirements."""
    recipe = hashlib.sha256(repr((sys.version, sys.base_prefix, requirements)).encode()).hexdigest()[:12]
    folder = cache_folder() / f"venv-{name}-{recipe}"
    folder.parent.mkdir(parents=True, exist_ok=True)
    # An environment cannot be renamed into place, so a marker tells whole from partial.
    marker = folder / ".complete"
    with folder.with_name(f"{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not marker.exists():
            venv.create(folder, clear=True, symlinks=True, with_pip=True)
            pip = [folder / "bin/python", "-I", "-m", "pip", "install", "--quiet", "--no-compile", *requirements]
            install = subprocess.run(pip, capture_output=True, text=True, pass_fds=[lock.fileno()])
            assert install.returncode == 0, f"Could not install {requirements}: {install.stderr[-2000:]}"
            marker.touch()
    return folder / "bin"
