import socket

import pytest

from jobrelay.local.ports import LOOPBACK, free_port, is_free


def test_a_free_port_is_kept_for_its_server():
    ports = [free_port() for _ in range(500)]
    assert len(set(ports)) == 500 and all(map(is_free, ports))
    with socket.socket() as other, pytest.raises(OSError, match="in use"):
        other.bind((LOOPBACK, ports[0]))
    socket.create_server((LOOPBACK, ports[0])).close()
