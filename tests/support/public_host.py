"""A public HTTPS host, staged in a private network namespace that has no route out.

python -m tests.support.public_host FOLDER PYTEST_ARGUMENTS...

The command makes the namespace, gives its loopback device an address that looks public, and runs pytest in it.
"""

import ctypes
import fcntl
import os
import socket
import struct
import sys
from pathlib import Path

HOST = "outputs.new-cdn.example"
ADDRESS = "93.184.216.34"
# A name that looks as public as the other, and leads to loopback.
PRIVATE_HOST = "inside.new-cdn.example"

CLONE_NEWNS, CLONE_NEWUSER, CLONE_NEWNET = 0x20000, 0x10000000, 0x40000000
MS_BIND, MS_REC, MS_PRIVATE = 0x1000, 0x4000, 0x40000
SIOCSIFFLAGS, SIOCSIFADDR, IFF_UP = 0x8914, 0x8916, 1


def enter_namespace(folder):
    """An ordinary user needs a user namespace too. It keeps their own id, since PostgreSQL refuses to be root."""
    user, group = os.geteuid(), os.getegid()
    _call("unshare", CLONE_NEWNS | CLONE_NEWNET | (CLONE_NEWUSER if user else 0))
    if user:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")

    hosts = folder / "hosts"
    hosts.write_text(f"127.0.0.1 localhost {socket.gethostname()} {PRIVATE_HOST}\n{ADDRESS} {HOST}\n")
    hosts.chmod(0o644)
    # Private first, so that the machine's own /etc/hosts stays as it is.
    _call("mount", None, b"/", None, ctypes.c_ulong(MS_REC | MS_PRIVATE), None)
    _call("mount", bytes(hosts), b"/etc/hosts", None, ctypes.c_ulong(MS_BIND), None)

    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
        address = struct.pack("16sH2x4s16x", b"lo:public", socket.AF_INET, socket.inet_aton(ADDRESS))
        fcntl.ioctl(control, SIOCSIFADDR, address)


def _call(name, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")


if __name__ == "__main__":
    try:
        enter_namespace(Path(sys.argv[1]))
    except (OSError, AttributeError) as error:
        sys.exit(
            f"Cannot make a private network namespace ({error}). This test needs Linux, and either root with "
            "CAP_SYS_ADMIN and CAP_NET_ADMIN, or an ordinary user who may make user namespaces."
        )
    # Only a process with one thread may make a user namespace, so libraries are imported afterwards.
    import pytest

    sys.exit(pytest.main(sys.argv[2:]))
