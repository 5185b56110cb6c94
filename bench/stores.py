"""Where a system keeps its files, and reading them back for the check."""

import hashlib
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bench.rig import Rig
from tests.support.s3 import LocalS3

PREFIX = "assets/"


class Directory:
    def __init__(self, root: Path) -> None:
        self._root = root
        self.settings = {"url": root.as_uri()}
        self.pids: dict[str, int] = {}

    def keys(self) -> set[str]:
        return {str(path.relative_to(self._root)) for path in (self._root / PREFIX).rglob("*") if path.is_file()}

    def sha256(self, key: str) -> str:
        return hashlib.sha256((self._root / key).read_bytes()).hexdigest()


class Bucket:
    def __init__(self, server: LocalS3) -> None:
        self.name, self.client = f"bench{secrets.token_hex(4)}", server.client()
        self.settings = server.settings(self.name)
        self.pids = {"S3 server": server.pid}
        self.client.make_bucket(self.name)

    def keys(self) -> set[str]:
        return {found.object_name for found in self.client.list_objects(self.name, PREFIX, recursive=True)}

    def sha256(self, key: str) -> str:
        with self.client.get_object(self.name, key) as reply:
            return hashlib.file_digest(reply, "sha256").hexdigest()


Store = Directory | Bucket


@contextmanager
def directory(rig: Rig) -> Iterator[Directory]:
    with tempfile.TemporaryDirectory(dir=rig.memory) as folder:
        yield Directory(Path(folder))


@contextmanager
def bucket(rig: Rig) -> Iterator[Bucket]:
    with rig.s3() as server:
        yield Bucket(server)
