"""A store in a directory.

A put writes a draft under `.unfinished`, syncs it, and renames it into place, so a reader never sees part of a file. A
delete removes empty folders, and can remove one that a put has just made. The put then makes it again.

Paths are plain strings, because `pathlib` would cost more than a small put's writes.
"""

import errno
import hashlib
import itertools
import os
import secrets
import sys
from collections.abc import Collection, Generator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from jobrelay.schemas.errors import Unavailable
from jobrelay.settings import MIB
from jobrelay.storage.base import ObjectMissing, StoreDenies, StoreFull
from jobrelay.storage.threaded import ThreadedStore, checked_folder

UNFINISHED = ".unfinished"
PLACING_TRIES_MAX = 100


class DirectoryStore(ThreadedStore):
    block_bytes = MIB
    failures = (OSError,)

    def __init__(self, root: Path) -> None:
        super().__init__()
        self._root = os.path.abspath(root)
        self._unfinished = f"{self._root}/{UNFINISHED}"
        # A random start keeps the drafts of different processes apart.
        self._draft_numbers = itertools.count(secrets.randbits(96))

    async def discard_unfinished(self, prefix: str) -> None:
        await self._run(self._discard_unfinished, checked_folder(prefix).removesuffix("/"))

    async def presign(self, key: str, valid_from: int, expires_at: int, headers: Mapping[str, str]) -> None:
        return None

    def _prepare(self) -> None:
        _sync_folders(_make_folders(self._unfinished))

    def _check(self) -> None:
        # If this folder is missing, the volume may not be mounted, so the store must not pass for empty.
        os.stat(self._unfinished)
        if not os.access(self._unfinished, os.W_OK):
            raise Unavailable("The store is unavailable", f"The storage directory {self._root} is not writable.")

    def _upload(self, key: str, content_type: str) -> "_FileUpload":
        draft = f"{self._unfinished}/{_draft_prefix(os.path.dirname(key))}{next(self._draft_numbers):x}"
        return _FileUpload(draft, f"{self._root}/{key}")

    def _read(self, key: str, start: int, length: int | None) -> Generator[bytes]:
        left = sys.maxsize if length is None else length
        try:
            with open(f"{self._root}/{key}", "rb", buffering=0) as file:
                left = min(left, os.fstat(file.fileno()).st_size - start)
                while left > 0 and (block := os.pread(file.fileno(), min(left, self.block_bytes), start)):
                    start += len(block)
                    left -= len(block)
                    yield block
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            os.stat(self._unfinished)
            raise ObjectMissing(f"The store has no object {key}.") from None

    def _keys(self, prefix: str) -> Generator[str]:
        try:
            entries = os.scandir(f"{self._root}/{prefix}")
        except (FileNotFoundError, NotADirectoryError):
            os.stat(self._unfinished)
            return
        with entries:
            for entry in entries:
                if entry.name.startswith("."):
                    continue
                if entry.is_dir():
                    yield from self._keys(f"{prefix}{entry.name}/")
                else:
                    yield prefix + entry.name

    def _delete(self, keys: Sequence[str]) -> None:
        os.stat(self._unfinished)
        changed = set()
        for key in keys:
            with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
                os.unlink(f"{self._root}/{key}")
            changed.add(self._prune(os.path.dirname(key)))
        _sync_folders([f"{self._root}/{folder}" for folder in changed])

    def _clear(self, prefix: str, keep: Collection[str]) -> None:
        self._delete([key for key in self._keys(prefix) if key not in keep])

    def _prune(self, folder: str) -> str:
        """Remove empty folders upwards, and return the first that stays. `rmdir` fails on one that holds a file."""
        while folder:
            try:
                os.rmdir(f"{self._root}/{folder}")
            except FileNotFoundError:
                pass
            except OSError:
                break
            folder = os.path.dirname(folder)
        return folder

    def _discard_unfinished(self, folder: str) -> None:
        prefix = _draft_prefix(folder)
        for name in os.listdir(self._unfinished):
            if name.startswith(prefix):
                with suppress(FileNotFoundError):
                    os.unlink(f"{self._unfinished}/{name}")
        self._prune(folder)

    def _unavailable(self, error: Exception) -> Unavailable:
        if isinstance(error, FileNotFoundError) and not os.path.exists(self._unfinished):
            return Unavailable("The store is unavailable", f"{self._root} is not set up. Run `jobrelay migrate`.")
        is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
        kind = StoreFull if is_full else StoreDenies if isinstance(error, PermissionError) else Unavailable
        return kind("The store is unavailable", f"The storage directory {self._root} failed: {error}")


class _FileUpload:
    def __init__(self, draft: str, target: str) -> None:
        self._draft = draft
        self._target = target
        self._descriptor: int | None = None

    def append(self, block: bytes) -> None:
        self._write(block)

    def finish(self, last_block: bytes) -> None:
        os.fsync(self._write(last_block))
        self._close()
        self._place()

    def abort(self) -> None:
        try:
            self._close()
        finally:
            os.unlink(self._draft)

    def _write(self, block: bytes) -> int:
        if self._descriptor is None:
            self._descriptor = os.open(self._draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        while block:
            block = block[os.write(self._descriptor, block) :]
        return self._descriptor

    def _close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    def _place(self) -> None:
        folder = os.path.dirname(self._target)
        # Sync the parent too, because another put may have made the folder and not yet synced it.
        changed = {folder, os.path.dirname(folder)}
        for tries_left in reversed(range(PLACING_TRIES_MAX)):
            try:
                changed.update(_make_folders(folder))
                os.rename(self._draft, self._target)
                break
            except FileNotFoundError:
                # A delete removed the folder while it was still empty. Try again, unless it is the draft that is gone.
                if not tries_left or not os.path.exists(self._draft):
                    raise
        _sync_folders(sorted(changed, reverse=True))


def _draft_prefix(folder: str) -> str:
    return hashlib.sha256(folder.encode()).hexdigest() + "-"


def _make_folders(folder: str) -> list[str]:
    """Make a folder and any that are missing above it. Returns the folders that gained an entry."""
    parent = os.path.dirname(folder)
    try:
        os.mkdir(folder)
    except FileExistsError:
        return []
    except FileNotFoundError:
        above = _make_folders(parent)
        with suppress(FileExistsError):
            os.mkdir(folder)
        return [parent, *above]
    return [parent]


def _sync_folders(folders: Sequence[str]) -> None:
    for folder in folders:
        try:
            descriptor = os.open(folder, os.O_RDONLY)
        except FileNotFoundError:
            continue  # A delete has removed it, and that delete syncs the parent.
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
