import json
import os
import shutil
import signal
import stat
import subprocess

import psutil
import psycopg
import pytest

from jobrelay.local import programs
from jobrelay.local.postgres import LocalPostgres
from jobrelay.schemas.errors import JobrelayError
from tests.local.helpers import query


@pytest.fixture
def postgres(tmp_path):
    server = LocalPostgres(tmp_path / "postgres")
    server.start()
    yield server
    server.stop()


@pytest.fixture
def bystander():
    with subprocess.Popen(["sleep", "600"]) as process:
        yield process
        process.kill()


def test_it_is_durable_private_and_never_root(postgres, tmp_path):
    assert [query(postgres, f"SHOW {name}") for name in ("fsync", "max_connections")] == ["on", "200"]
    query(postgres, "CREATE DATABASE another")
    assert psutil.Process(postgres.pid).uids().effective != 0
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (tmp_path, postgres.data_dir / "password")]
    assert modes == [0o700, 0o600]
    with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
        psycopg.connect(postgres.url, password="wrong")
    assert b"database dump complete" in subprocess.check_output([postgres.program("pg_dump"), postgres.url])


@pytest.mark.faults
def test_stop_waits_neither_for_clients_nor_for_a_paused_server(postgres):
    with psycopg.connect(postgres.url):
        os.kill(postgres.pid, signal.SIGSTOP)
        postgres.stop()
    assert "database system is shut down" in (postgres.data_dir / "server.log").read_text()


@pytest.mark.faults
def test_another_program_with_the_old_process_id_is_left_alone(postgres, bystander):
    record_file, lock_file = postgres.data_dir / "process.json", postgres.data_dir / "data/postmaster.pid"
    record = json.loads(record_file.read_text())
    postgres.kill()
    record_file.write_text(json.dumps({**record, "pid": bystander.pid, "started": 1, "parent": 0}))
    lock_file.write_text(lock_file.read_text().replace(str(record["pid"]), str(bystander.pid), 1))
    postgres.start()
    assert query(postgres, "SELECT 1") == 1
    assert bystander.poll() is None


def test_a_server_whose_parent_lives_is_no_orphan(postgres):
    with pytest.raises(JobrelayError, match=f"in use by process {os.getpid()}"):
        LocalPostgres(postgres.data_dir).start()
    assert query(postgres, "SELECT 1") == 1


@pytest.mark.faults
def test_a_copy_of_the_directory_opens(postgres, tmp_path):
    query(postgres, "CREATE TABLE notes AS SELECT 'kept' AS note")
    postgres.stop()
    copy = LocalPostgres(shutil.copytree(postgres.data_dir, tmp_path / "copy"))
    copy.start()
    try:
        assert query(copy, "SELECT note FROM notes") == "kept"
    finally:
        copy.stop()


@pytest.mark.faults
def test_a_lost_password_is_named(postgres):
    postgres.stop()
    (postgres.data_dir / "password").unlink()
    with pytest.raises(JobrelayError, match="refuses the password"):
        postgres.start()
    assert not postgres.running


def test_data_of_another_major_version_asks_for_that_version(tmp_path, monkeypatch):
    def offline(spec, *arguments, **options):
        raise JobrelayError(f"Could not fetch {spec}")

    monkeypatch.setattr(programs, "fetch_conda", offline)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/PG_VERSION").write_text("99\n")
    with pytest.raises(JobrelayError, match=r"only by PostgreSQL 99.*postgresql=99"):
        LocalPostgres(tmp_path).start()
