"""A real replica that stopped following its primary, and is then promoted in its place."""

import shutil
import subprocess

import psycopg


def take_replica(postgres):
    """It holds what the primary has now, and will never get more."""
    replica = postgres.data_dir / "replica"
    shutil.rmtree(replica, ignore_errors=True)
    command = [postgres.program("pg_basebackup"), "--dbname", postgres.url, "--pgdata", replica]
    subprocess.run([*command, "--checkpoint=fast", "--no-sync"], check=True, capture_output=True)
    (replica / "standby.signal").touch()


def replace_primary(postgres):
    """Kill the primary, and start the replica on its port. It is read-only until `promote`."""
    postgres.kill()
    shutil.rmtree(postgres.data_dir / "data")
    (postgres.data_dir / "replica").rename(postgres.data_dir / "data")
    postgres.start()


def promote(postgres):
    with psycopg.connect(postgres.url, autocommit=True) as connection:
        assert connection.execute("SELECT pg_promote()").fetchone() == (True,)


def fail_over(postgres):
    replace_primary(postgres)
    promote(postgres)
