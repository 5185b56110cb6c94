"""Free loopback ports, remembered across restarts."""

import json
import socket
from collections.abc import Sequence
from pathlib import Path

from jobrelay.local.files import write_private

LOOPBACK = "127.0.0.1"


def free_port() -> int:
    """A port that the system gives to nobody else for about a minute, but that a server can listen on at once.

    Closing our end of a connection first leaves the port in TIME_WAIT, which only SO_REUSEADDR gets past.
    """
    with socket.create_server((LOOPBACK, 0)) as server, socket.create_connection(server.getsockname()):
        server.accept()[0].close()
        return int(server.getsockname()[1])


def is_free(port: int) -> bool:
    with socket.socket() as probe:
        # The servers set this too, so a stopped server's closing connections do not make its port look taken.
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((LOOPBACK, port))
        except OSError:
            return False
        return True


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        probe.settimeout(1)
        return probe.connect_ex((LOOPBACK, port)) == 0


def remembered_ports(file: Path, names: Sequence[str]) -> dict[str, int]:
    """One port for each name: the one that `file` remembers, or a new one if that is taken."""
    remembered: dict[str, int] = json.loads(file.read_text()) if file.exists() else {}
    ports = {name: port for name, port in remembered.items() if name in names and is_free(port)}
    for name in names:
        while name not in ports:
            if (port := free_port()) not in ports.values():
                ports[name] = port
    if ports != remembered:
        write_private(file, json.dumps(ports))
    return ports
