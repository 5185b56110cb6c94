"""A real PgBouncer in transaction mode, as a child process."""

import os
import shutil
from urllib.parse import urlsplit

from jobrelay.local.ports import LOOPBACK, is_listening
from jobrelay.local.server import LocalServer
from tests.support.debian import fetch_debian, library_path

# conda-forge has no PgBouncer. These are Debian's package, and the libraries of it that a small system lacks.
PACKAGES = ("pgbouncer", "?and(?not(?virtual), ?or(?name(^libc-?ares2$), ?name(^libevent-2[.]1-7)))")

# Beyond the addresses and the login, everything is as PgBouncer ships it.
SETTINGS = """\
[databases]
* = host={host} port={server_port}
[pgbouncer]
listen_addr = {host}
listen_port = {port}
unix_socket_dir =
auth_type = scram-sha-256
auth_file = users.txt
pool_mode = transaction
"""


def find_pgbouncer():
    """The program, and the variables that it needs."""
    if installed := shutil.which("pgbouncer", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"])):
        return installed, {}
    folder = fetch_debian("pgbouncer", *PACKAGES)
    return folder / "usr/sbin/pgbouncer", {"LD_LIBRARY_PATH": library_path(folder)}


class LocalPgBouncer(LocalServer):
    name = "PgBouncer"

    def __init__(self, data_dir, postgres):
        super().__init__(data_dir)
        self._server = urlsplit(postgres.url)

    def in_front_of(self, url):
        return url.replace(f":{self._server.port}/", f":{self.port}/")

    def _spawn(self):
        program, variables = find_pgbouncer()
        (self.data_dir / "users.txt").write_text(f'"{self._server.username}" "{self._server.password}"\n')
        settings = SETTINGS.format(host=LOOPBACK, port=self.port, server_port=self._server.port)
        (self.data_dir / "pgbouncer.ini").write_text(settings)
        as_user = ["--user", "nobody"] if os.geteuid() == 0 else []  # It refuses to run as root.
        self.data_dir.chmod(0o755)
        self._child.spawn([program, *as_user, "pgbouncer.ini"], variables)

    def _serves(self):
        return is_listening(self.port)
