"""Builds and runs images with buildah, which needs no engine and no registry. It must run as root."""

import fcntl
import json
import os
import resource
import shutil
import ssl
import subprocess

from jobrelay.local.fetch import cache_folder, fetch_conda
from tests.support.debian import fetch_debian

AUTHORITIES = "/etc/ssl/certs/ca-certificates.crt"


def run(*command):
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout.strip()


def debian_with_python():
    """An archive of a minimal Debian 12, whose Python is 3.11. It is made once, in the user's cache."""
    program = shutil.which("mmdebstrap") or fetch_debian("mmdebstrap", "mmdebstrap") / "usr/bin/mmdebstrap"
    archive = cache_folder() / "bookworm-python.tar"
    with archive.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not archive.exists():
            draft, packages = archive.with_suffix(".new.tar"), "python3,python3-venv,python-is-python3,ca-certificates"
            run(program, "--variant=minbase", f"--include={packages}", "bookworm", draft)
            draft.rename(archive)
    return archive


def _present_limits():
    """buildah would otherwise ask for higher ones, which it cannot have inside a container."""
    limits = {"nofile": resource.RLIMIT_NOFILE, "nproc": resource.RLIMIT_NPROC}
    return ["--ulimit={}={}:{}".format(name, *resource.getrlimit(limit)) for name, limit in limits.items()]


class Buildah:
    def __init__(self, folder):
        assert os.geteuid() == 0, "Run this test as root: without an engine, buildah needs chroot."
        prefix = fetch_conda("buildah")
        self._policy = f"--signature-policy={prefix}/etc/containers/policy.json"
        storage = [f"--root={folder}/images", f"--runroot={folder}/state", "--storage-driver=vfs"]
        # buildah wants its network helper even where it sets up no network, and conda-forge's package lacks it.
        helpers = f"CONTAINERS_HELPER_BINARY_DIR={fetch_debian('netavark', 'netavark')}/usr/lib/podman"
        self._command = ["env", "BUILDAH_ISOLATION=chroot", helpers, prefix / "bin/buildah", *storage]

    def __call__(self, *arguments):
        return run(*self._command, *arguments)

    def stand_in_for(self, base):
        """Give the name of a base image to Debian with Python. Its pip trusts what this machine trusts."""
        container = self("from", self._policy, "scratch")
        self("add", container, debian_with_python(), "/")
        self("copy", container, ssl.get_default_verify_paths().cafile, AUTHORITIES)
        variables = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "PIP_CERT": AUTHORITIES}
        variables |= {name: os.environ[name] for name in ("PIP_INDEX_URL",) if name in os.environ}
        self("config", *(f"--env={name}={value}" for name, value in variables.items()), container)
        self("commit", self._policy, "--rm", container, base)

    def build(self, folder):
        """Return a container of the folder's image, and the image's configuration."""
        options = [self._policy, "--pull=never", *_present_limits()]
        self("build", *options, "--tag=built", folder)
        config = json.loads(self("inspect", "--type=image", "built"))["OCIv1"]["config"]
        return self("from", *options, "built"), config

    def in_container(self, container, variables, *options):
        """The start of a command that runs a program there, as the image's user and on this machine's network."""
        environment = [f"--env={name}={value}" for name, value in variables.items()]
        return [*self._command, "run", *environment, *options, container, "--"]
