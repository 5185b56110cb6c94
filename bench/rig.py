"""The servers that every system shares."""

import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psycopg

from bench.options import Options
from bench.programs import tell
from bench.topics import Topics
from jobrelay.local.servers import LocalServers
from tests.support.s3 import LocalS3

WARM_UP_SECONDS = 8
MEMORY = Path("/dev/shm")
MEMORY_BYTES_NEEDED = 6 * 2**30


@dataclass(frozen=True)
class Space:
    """One installation's share of the servers. Its name prefixes its topics."""

    name: str
    folder: Path
    database_url: str


@dataclass(frozen=True)
class Rig:
    options: Options
    servers: LocalServers
    topics: Topics
    disk: Path
    memory: Path

    @property
    def pids(self) -> dict[str, int]:
        return {server.name: server.pid for server in (self.servers.postgres, self.servers.kafka) if server.pid}

    @contextmanager
    def space(self) -> Iterator[Space]:
        """Removed afterwards, so that no vacuum or flush of one system's data slows the next."""
        name, url = f"bench{secrets.token_hex(4)}", self.servers.postgres.url
        with psycopg.connect(url, autocommit=True) as admin, tempfile.TemporaryDirectory(dir=self.disk) as folder:
            admin.execute(f"CREATE DATABASE {name}")
            try:
                yield Space(name, Path(folder), f"{url.rpartition('/')[0]}/{name}")
            finally:
                admin.execute(f"DROP DATABASE {name} WITH (FORCE)")
                self.topics.delete_all(name)

    @contextmanager
    def s3(self) -> Iterator[LocalS3]:
        with tempfile.TemporaryDirectory(dir=self.memory) as folder:
            server = LocalS3(Path(folder), tell)
            server.start()
            try:
                yield server
            finally:
                server.kill()


@contextmanager
def open_rig(options: Options) -> Iterator[Rig]:
    with ExitStack() as stack:
        # Databases sync to a real disk. /tmp is memory on some systems, and /var/tmp is not.
        disk = memory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="jobrelay-bench-", dir="/var/tmp")))
        # Stored files go to memory, so that the disk does not decide.
        if MEMORY.is_dir() and shutil.disk_usage(MEMORY).free > MEMORY_BYTES_NEEDED * options.scale:
            memory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="jobrelay-bench-", dir=MEMORY)))
        print(f"Stored files go to {'disk' if memory == disk else 'memory'}", flush=True)
        servers = stack.enter_context(LocalServers(disk / "servers"))
        topics = Topics(servers.kafka.bootstrap_servers)
        topics.warm_up(options.seconds(WARM_UP_SECONDS))
        yield Rig(options, servers, topics, disk, memory)
