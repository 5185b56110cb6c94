"""Both servers together: restarts, kills and interrupts."""

import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest

from jobrelay.local.kafka import LocalKafka
from jobrelay.local.servers import LocalServers
from jobrelay.schemas.errors import JobrelayError
from tests.local.helpers import assert_notes_kept, descendants, living, own_children, write_notes

PARENT = """
import signal, sys
from pathlib import Path
from jobrelay.local.servers import LocalServers
from tests.local.helpers import write_notes

signal.signal(signal.SIGINT, signal.default_int_handler)
with LocalServers(Path(sys.argv[1])) as servers:
    write_notes(servers)
    print("ready", flush=True)
    sys.stdin.read()
"""


@contextmanager
def parent_process(directory, root):
    """Another process that runs the servers, and all of its descendants."""
    with subprocess.Popen(
        [sys.executable, "-c", PARENT, directory],
        cwd=root,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as parent:
        assert parent.stdout.readline() == b"ready\n"
        family = descendants(parent.pid)
        try:
            yield parent, family
        finally:
            for process in living(family):
                with suppress(psutil.NoSuchProcess):
                    process.kill()


@pytest.mark.long
def test_servers_keep_their_data_through_kills_and_on_new_ports(tmp_path):
    directory = tmp_path / "my data, #1"
    earlier = own_children()
    with LocalServers(directory) as servers:
        write_notes(servers)
        with pytest.raises(JobrelayError, match="in use by another jobrelay"), LocalServers(directory):
            pass
        sockets = [each for process in own_children() - earlier for each in process.net_connections("tcp")]
        assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}

        addresses = (servers.kafka.bootstrap_servers, servers.postgres.url)
        taken = [*servers.kafka._ports.values(), servers.postgres.port]
        for server in (servers.kafka, servers.postgres):
            server.kill()
            assert not server.running
            server.start()
        assert (servers.kafka.bootstrap_servers, servers.postgres.url) == addresses
        assert_notes_kept(servers)
    assert own_children() <= earlier

    with ExitStack() as stack:
        for port in taken:
            stack.enter_context(socket.create_server(("127.0.0.1", port)))
        servers = stack.enter_context(LocalServers(directory))
        assert not {servers.kafka.port, servers.postgres.port} & set(taken)
        assert_notes_kept(servers)


@pytest.mark.parametrize("children", ["orphaned", "killed"])
@pytest.mark.long
def test_a_start_after_the_parent_was_killed(tmp_path, pytestconfig, children):
    with parent_process(tmp_path, pytestconfig.rootpath) as (parent, family):
        parent.kill()
        parent.wait()
        assert living(family)
        if children == "killed":
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        with LocalServers(tmp_path) as servers:
            assert not living(family)
            assert_notes_kept(servers)


@pytest.mark.faults
def test_ctrl_c_reaches_only_the_parent_which_stops_the_rest(tmp_path, pytestconfig):
    with parent_process(tmp_path, pytestconfig.rootpath) as (parent, family):
        servers = psutil.Process(parent.pid).children()
        assert [os.getsid(server.pid) for server in servers] == [server.pid for server in servers]
        os.killpg(parent.pid, signal.SIGINT)
        parent.wait()
        assert not living(family)
    assert "database system is shut down" in (tmp_path / "postgres/server.log").read_text()


def test_an_interrupted_start_leaves_nothing_running(tmp_path):
    def interrupt_while_kafka_boots(line):
        if line == "Starting PostgreSQL":
            assert servers.kafka.running
            raise KeyboardInterrupt

    earlier = own_children()
    servers = LocalServers(tmp_path, interrupt_while_kafka_boots)
    with pytest.raises(KeyboardInterrupt), servers:
        pass
    assert own_children() <= earlier


def test_a_failed_start_shows_the_log(tmp_path):
    (tmp_path / "data").mkdir()
    kafka = LocalKafka(tmp_path)
    with pytest.raises(JobrelayError, match=r"(?s)Kafka stopped while starting.*meta\.properties"):
        kafka.start()


def test_a_directory_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(JobrelayError, match="Cannot keep data in"), LocalServers(tmp_path / "file"):
        pass
