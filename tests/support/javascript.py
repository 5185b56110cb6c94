"""Node, and npm packages that are installed once into the user's cache. As a program, it runs a command with Node."""

import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

from jobrelay.local.fetch import cache_folder, fetch_conda

NODE_OLDEST = 20
NODE_FETCHED = 22


def with_node() -> dict[str, str]:
    """Variables under which `node` and `npm` run. Node is fetched if the machine has none that is new enough."""
    variables = os.environ | {"npm_config_update_notifier": "false"}
    if not _has_node():
        variables["PATH"] = f"{fetch_conda(f'nodejs={NODE_FETCHED}') / 'bin'}{os.pathsep}{variables['PATH']}"
    return variables


def node_environment(*packages: str) -> dict[str, str]:
    """Variables under which `node` runs and can `require` pinned packages, such as `replicate@1.4.0`."""
    variables = with_node()
    return variables | {"NODE_PATH": str(_installed(packages, variables) / "node_modules")}


def _has_node() -> bool:
    if not (shutil.which("node") and shutil.which("npm")):
        return False
    version = subprocess.run(["node", "--version"], capture_output=True, text=True, check=True).stdout
    return int(version.removeprefix("v").partition(".")[0]) >= NODE_OLDEST


def _installed(packages: tuple[str, ...], variables: dict[str, str]) -> Path:
    folder = cache_folder() / f"npm-{'+'.join(packages).replace('/', '-')}"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / ".complete").exists():
            quiet = ["--no-package-lock", "--no-save", "--no-audit", "--no-fund", "--ignore-scripts", "--omit=optional"]
            command = ["npm", "install", "--prefix", folder, *quiet, *packages]
            install = subprocess.run(command, env=variables, capture_output=True, text=True)
            assert install.returncode == 0, f"Could not install {packages}: {install.stderr[-2000:]}"
            (folder / ".complete").touch()
    return folder


if __name__ == "__main__":
    os.execvpe(sys.argv[1], sys.argv[1:], with_node())
