"""What the benchmark builds or fetches on first use, into the user's cache."""

import fcntl
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from bench.checks import Failed
from jobrelay.local.fetch import cache_folder, fetch_conda

BENCH = Path(__file__).parent
GO_MINOR_OLDEST = 22
RESTATE_VERSION = "1.8.1"


def tell(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def driver() -> Path:
    def build(folder: Path) -> None:
        offline = {"CGO_ENABLED": "0", "GOTOOLCHAIN": "local", "GOPROXY": "off", "GOWORK": "off"}
        _run([_go(), "build", "-buildvcs=false", "-o", folder / "driver"], BENCH / "driver", offline)

    return _once(f"driver-{_digest(sorted(BENCH.glob('driver/*')))}", build) / "driver"


def peer_python(name: str) -> Path:
    """An environment of the peer's own, on the Python that jobrelay runs on."""
    requirements = BENCH / "peers" / "requirements" / f"{name}.txt"

    def install(folder: Path) -> None:
        _run([sys.executable, "-m", "venv", folder], folder)
        _run([folder / "bin/python", "-m", "pip", "install", "--disable-pip-version-check", "-r", requirements], folder)

    return _once(f"{name}-{platform.python_version()}-{_digest([requirements])}", install) / "bin/python"


def restate_server() -> Path:
    """From its makers' npm package for this platform, which is only unpacked: no install script runs."""
    machine = "x64" if platform.machine() == "x86_64" else "arm64"
    package = f"@restatedev/restate-server-{sys.platform}-{machine}@{RESTATE_VERSION}"

    def unpack(folder: Path) -> None:
        npm = _tool("npm", "nodejs")
        path = {"PATH": os.pathsep.join([str(npm.parent), *os.get_exec_path()])}
        _run([npm, "pack", "--no-update-notifier", package], folder, path)
        (packed,) = folder.glob("*.tgz")
        with tarfile.open(packed) as archive, (folder / "restate-server").open("wb") as program:
            shutil.copyfileobj(archive.extractfile("package/bin/restate-server"), program)
        (folder / "restate-server").chmod(0o755)
        packed.unlink()

    return _once(f"restate-server-{RESTATE_VERSION}", unpack) / "restate-server"


def curl() -> Path:
    return _tool("curl", "curl")


def sha256sum() -> Path:
    return _tool("sha256sum", "coreutils")


def _go() -> Path:
    if go := shutil.which("go"):
        version = re.search(r"go1\.(\d+)", subprocess.run([go, "version"], capture_output=True, text=True).stdout)
        if version and int(version[1]) >= GO_MINOR_OLDEST:
            return Path(go)
    return fetch_conda("go", tell) / "bin/go"


def _tool(name: str, conda_package: str) -> Path:
    return Path(shutil.which(name) or fetch_conda(conda_package, tell) / "bin" / name)


def _digest(files: Sequence[Path]) -> str:
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


def _once(name: str, make: Callable[[Path], None]) -> Path:
    folder = cache_folder() / "bench" / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    with folder.with_name(f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        # A virtual environment cannot be renamed into place, so a marker tells whole from partial.
        if not (folder / ".complete").exists():
            tell(f"Preparing {folder} (first use only)")
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            make(folder)
            (folder / ".complete").touch()
    return folder


def _run(command: Sequence[str | Path], folder: Path, variables: Mapping[str, str] | None = None) -> None:
    done = subprocess.run(command, cwd=folder, env={**os.environ, **(variables or {})}, capture_output=True, text=True)
    if done.returncode != 0:
        raise Failed(f"`{' '.join(map(str, command))}` failed:\n{done.stderr[-2000:]}")
