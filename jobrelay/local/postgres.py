"""A real PostgreSQL, as a child process."""

import os
import pwd
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import psycopg

from jobrelay.local.child import is_alive
from jobrelay.local.files import remembered_secret
from jobrelay.local.ports import LOOPBACK
from jobrelay.local.programs import find_postgres
from jobrelay.local.server import LocalServer
from jobrelay.schemas.errors import JobrelayError

USER = DATABASE = "jobrelay"

INITDB_OPTIONS = (
    f"--username={USER}",
    "--auth-host=scram-sha-256",
    "--auth-local=reject",
    "--encoding=UTF8",
    "--no-locale",
)
SERVER_OPTIONS = (f"--listen_addresses={LOOPBACK}", "--unix_socket_directories=", "--max_connections=200")


class LocalPostgres(LocalServer):
    name = "PostgreSQL"
    stop_signal = signal.SIGINT  # SIGTERM would wait for every client to leave.

    _programs: Path | None = None

    @property
    def url(self) -> str:
        port = self.port
        return f"postgresql://{USER}:{self._password}@{LOOPBACK}:{port}/{DATABASE}"

    def program(self, name: str) -> Path:
        """A program of the server's own version, such as `pg_dump`."""
        self._programs = self._programs or self._find_programs()
        return self._programs / name

    @property
    def _cluster(self) -> Path:
        return self.data_dir / "data"

    @property
    def _password(self) -> str:
        return remembered_secret(self.data_dir / "password")

    def _find_programs(self) -> Path:
        version_file = self._cluster / "PG_VERSION"
        major = int(version_file.read_text()) if version_file.exists() else None
        try:
            return find_postgres(major, _server_account(), self._report)
        except JobrelayError as error:
            if major is None:
                raise
            raise JobrelayError(
                f"{self._cluster} can be opened only by PostgreSQL {major}, which is not installed. {error}"
            ) from error

    def _spawn(self) -> None:
        postgres = self.program("postgres")
        self._report("Starting PostgreSQL")
        if not self._cluster.exists():
            self._create_cluster()
        self._remove_stale_lock()
        with _handed_to_server(self._cluster) as options:
            self._child.spawn([postgres, f"--port={self.port}", *SERVER_OPTIONS], **options)

    def _create_cluster(self) -> None:
        draft = self.data_dir / "data.new"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(mode=0o700)
        with _handed_to_server(draft) as options, tempfile.TemporaryFile("w+") as script:
            self._child.run([self.program("initdb"), *INITDB_OPTIONS], **options)
            script.write(f"ALTER ROLE {USER} PASSWORD '{self._password}'\nCREATE DATABASE {DATABASE}\n")
            script.seek(0)
            # A statement that fails must stay out of the log, for the password's sake.
            single_user = ["--single", "--exit_on_error=on", "--log_min_error_statement=panic", "postgres"]
            self._child.run([self.program("postgres"), *single_user], stdin=script, **options)
        draft.rename(self._cluster)

    def _remove_stale_lock(self) -> None:
        """Remove a dead server's lock file. PostgreSQL would refuse to start if any process had reused that id."""
        lock = self._cluster / "postmaster.pid"
        with suppress(FileNotFoundError, ValueError, psutil.NoSuchProcess):
            holder = psutil.Process(int(lock.read_text().partition("\n")[0]))
            if is_alive(holder) and holder.name() == "postgres":
                return
        lock.unlink(missing_ok=True)

    def _serves(self) -> bool:
        try:
            psycopg.connect(self.url, connect_timeout=2, sslmode="disable", gssencmode="disable").close()
        except psycopg.OperationalError as error:
            if "password authentication failed" in str(error):
                raise JobrelayError(f"PostgreSQL refuses the password in {self.data_dir}/password.") from None
            return False
        return True


def _server_account() -> dict[str, Any]:
    """The `subprocess` options that change user, which only root needs: PostgreSQL refuses to run as root."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


@contextmanager
def _handed_to_server(cluster: Path) -> Iterator[dict[str, Any]]:
    """The `Child` options under which a PostgreSQL program can use this folder."""
    account = _server_account()
    if account and cluster.stat().st_uid != account["user"]:
        for path in [*cluster.rglob("*"), cluster]:
            os.chown(path, account["user"], account["group"], follow_symlinks=False)
    descriptor = os.open(cluster, os.O_RDONLY | os.O_DIRECTORY)
    try:
        # Through an inherited descriptor, the other user needs no access to the folders above, such as /root.
        location = f"/proc/self/fd/{descriptor}" if account and sys.platform == "linux" else str(cluster)
        yield {"env": {"PGDATA": location, "LC_ALL": "C"}, "cwd": "/", "pass_fds": [descriptor], **account}
    finally:
        os.close(descriptor)
