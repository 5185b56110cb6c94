"""Notices that the settings' files have changed, and decides what a running process takes of them.

The files are read again rather than watched with inotify, which sees neither the swap of a link by which Kubernetes
updates a mounted folder, nor a network disk. They are small.
"""

import difflib
import logging
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from jobrelay.adapters.registry import open_adapters
from jobrelay.api.facade.lookups import check_facade
from jobrelay.net.tokens import receiver_keys
from jobrelay.schemas.errors import JobrelayError, SettingsError
from jobrelay.settings import Settings
from jobrelay.settings.changes import differences, without_restart
from jobrelay.settings.loading import find_file, load_settings
from jobrelay.telemetry import metrics
from jobrelay.telemetry.logs import start_logging
from jobrelay.workers.notifier import check_standing_endpoints

log = logging.getLogger(__name__)

# A change is taken once two looks have seen the same, so that a file is not read while it is being written.
LOOK_SECONDS = 1
# A file that has lost its last lines must stand still for this many looks, since its writer may only have paused.
LOOKS_AT_A_SHORTER_FILE = 10


class Reload(NamedTuple):
    """The settings to run with, and how they fall short of the files."""

    settings: Settings
    is_refused: bool = False
    needs_restart: tuple[str, ...] = ()

    def report(self) -> None:
        metrics.settings_refused.set(self.is_refused)
        metrics.settings_needing_restart.set(len(self.needs_restart))


class _File(NamedTuple):
    inode: int
    content: bytes


def _read(path: Path) -> _File | None:
    try:
        return _File(path.stat().st_ino, path.read_bytes()) if path.is_file() else None
    except OSError:
        return None


def lost_end(before: bytes, after: bytes) -> Literal["shorter", "torn"] | None:
    """How a file has lost its end. The first part of a TOML file is often valid, and would drop a limit.

    A person may remove whole lines, as in a rollback. Only a failed write leaves part of a line, or nothing.
    """
    old, new = (
        [it for it in map(bytes.strip, text.splitlines()) if it[:1] not in (b"", b"#")] for text in (before, after)
    )
    if not old or old[-1:] == new[-1:]:
        return None
    if not new or (not after.endswith(b"\n") and new[-1] not in old and any(it.startswith(new[-1]) for it in old)):
        return "torn"
    _, old_start, _, new_start, _ = difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes()[-1]
    lacks_its_line_end = before.endswith(b"\n") and not after.endswith(b"\n")
    return "shorter" if lacks_its_line_end or len(new) - new_start < len(old) - old_start else None


class SettingsWatch:
    """Loads the settings, and then follows their files. Under `--workers` only the parent has one."""

    def __init__(self, path: Path | None, environ: Mapping[str, str], *, only_receives: bool = False) -> None:
        self._path = find_file(path, environ)
        self._environ = dict(environ)
        self._only_receives = only_receives
        self._sources: set[Path] = set()
        self._is_asked = False
        self._equal_looks = 0
        self.reload_signal: int | None = None
        self._taken = _read(self._path) if self._path else None  # The settings file, as it was last accepted.
        self._started = self._load()
        self.current = Reload(self._started)
        # All the files as the last look saw them, and as they were when last accepted or refused.
        self._seen = self._judged = self._snapshot() | ({self._path: self._taken} if self._path else {})

    def reload_on_sighup(self) -> None:
        self.reload_signal = signal.SIGHUP
        signal.signal(signal.SIGHUP, lambda *_: self.ask())

    def ask(self) -> None:
        """Have the next look take the files as they are."""
        self._is_asked = True

    def look(self) -> Reload | None:
        """Return what to run with, if the files have changed since they were last judged. This call blocks."""
        is_asked, self._is_asked = self._is_asked, False
        earlier, self._seen = self._seen, self._snapshot()
        self._equal_looks = self._equal_looks + 1 if self._seen == earlier else 0
        if not is_asked and (not self._equal_looks or self._seen == self._judged):
            return None
        loss = None if is_asked else self._lost_end()
        if loss == "shorter" and self._equal_looks < LOOKS_AT_A_SHORTER_FILE:
            return None
        try:
            wanted: Settings | Exception = self._load()
        except Exception as error:
            wanted = error
        if self._snapshot() != self._seen:  # A file changed as it was read, or the settings name a new one.
            self._is_asked |= is_asked
            return None
        self._judged = self._seen
        try:
            if isinstance(wanted, Exception):
                raise wanted
            if loss == "torn":
                raise SettingsError(f"{self._path} looks half written. If it is whole, send SIGHUP.")
            self._take(wanted)
        except Exception as error:  # Not even a plugin's bug may stop a process that is running well.
            is_bug = not isinstance(error, JobrelayError)
            log.error("The changed settings are refused, and the old ones stay. %s", error, exc_info=is_bug)
            self.current = self.current._replace(is_refused=True)
        return self.current

    def _load(self) -> Settings:
        return load_settings(self._path, self._environ, only_receives=self._only_receives, sources=self._sources)

    def _snapshot(self) -> dict[Path, _File | None]:
        return {path: _read(path) for path in self._sources}

    def _settings_file(self) -> _File | None:
        return self._seen[self._path] if self._path else None

    def _lost_end(self) -> Literal["shorter", "torn"] | None:
        """A file that was renamed into place, as Kubernetes and most tools do it, is whole."""
        before, after = self._taken, self._settings_file()
        return lost_end(before.content, after.content) if before and after and before.inode == after.inode else None

    def _take(self, wanted: Settings) -> None:
        running = self.current.settings
        settings = without_restart(running, wanted)
        if receiver_keys(running)[0] not in receiver_keys(settings):
            raise SettingsError(
                "A new secret_key would void the webhook URLs of open jobs, unless the old one is in "
                "secret_key_fallbacks. To drop a key at once, restart."
            )
        open_adapters(settings)
        check_standing_endpoints(settings)
        check_facade(settings)
        # The port may have been chosen at start, so it is the file's own change that counts.
        waiting = tuple(differences(settings.model_copy(update={"server": self._started.server}), wanted))
        self.current = Reload(settings, needs_restart=waiting)
        self._taken = self._settings_file()
        start_logging(settings)
        log.info("Reloaded the settings. Changed: %s.", ", ".join(differences(running, settings)) or "nothing")
        if waiting:
            log.warning("These changes need a restart, and are not in effect: %s.", ", ".join(waiting))
