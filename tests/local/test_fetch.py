import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from jobrelay.local import fetch, programs
from jobrelay.local.servers import LocalServers
from jobrelay.schemas.errors import JobrelayError
from tests.local.helpers import assert_notes_kept, write_notes


@pytest.fixture
def cache(monkeypatch):
    """An empty cache folder. Root runs PostgreSQL as a user who cannot enter pytest's own folders."""
    with tempfile.TemporaryDirectory(prefix="jobrelay cache ") as folder:
        Path(folder).chmod(0o755)
        monkeypatch.setattr(fetch, "cache_folder", lambda for_all_users=False: Path(folder))
        yield Path(folder)


def test_fetches_at_the_same_time_download_once_and_drop_what_was_interrupted(cache, monkeypatch):
    downloads = []

    def download(kind, spec, folder, lock):
        downloads.append(spec)
        folder.mkdir()
        if len(downloads) == 1:
            (folder / "half").touch()
            raise KeyboardInterrupt
        (folder / "whole").touch()

    monkeypatch.setattr(fetch, "_download", download)
    with pytest.raises(KeyboardInterrupt):
        fetch.fetch_conda("tool=1")
    with ThreadPoolExecutor(4) as pool:
        (folder,) = set(pool.map(fetch.fetch_conda, ["tool=1"] * 4))
    assert sorted(path.name for path in folder.iterdir()) == [".complete", "whole"]
    assert len(downloads) == 2


def test_a_failed_download_says_why(cache):
    with pytest.raises(JobrelayError, match=r"Could not fetch .*MatchSpec"):
        fetch.fetch_conda("tool[[")


def test_an_old_java_is_passed_over(tmp_path, monkeypatch):
    java = tmp_path / "java"
    java.write_text("#!/bin/sh\necho 'openjdk version \"1.8.0_402\"' >&2\n")
    java.chmod(0o755)
    monkeypatch.delenv("JAVA_HOME", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(programs, "fetch_conda", lambda spec, report: tmp_path / "fetched")
    assert programs.find_java(print).is_relative_to(tmp_path / "fetched")


@pytest.mark.long
@pytest.mark.timeout(900)
def test_a_machine_with_nothing_installed_fetches_everything_once(cache, tmp_path, monkeypatch):
    monkeypatch.delenv("JAVA_HOME", raising=False)
    monkeypatch.setattr(shutil, "which", lambda name: None)
    monkeypatch.setattr(programs, "POSTGRES_FOLDERS", ())
    lines = []
    with LocalServers(tmp_path, lines.append) as servers:
        write_notes(servers)
        for server in (servers.kafka, servers.postgres):
            assert Path(psutil.Process(server.pid).cmdline()[0]).is_relative_to(cache)
    assert sum(line.startswith("Fetching") for line in lines) == 3

    monkeypatch.delattr(fetch, "_download")
    with LocalServers(tmp_path) as servers:
        assert_notes_kept(servers)
