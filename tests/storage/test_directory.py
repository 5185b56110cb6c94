import asyncio
import os

import pytest

from jobrelay.schemas.errors import Unavailable
from jobrelay.storage.base import ObjectMissing
from tests.storage.helpers import KEY, keys, put, read


@pytest.fixture
async def store(store_at, tmp_path):
    store = store_at(url=tmp_path.as_uri())
    await store.prepare()
    return store


async def test_a_put_syncs_its_file_before_it_shows_and_its_new_folders_after(store, tmp_path, monkeypatch):
    target = tmp_path / KEY
    synced = []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file).st_ino, target.exists())))
    await put(store, KEY)
    folders = [(folder.stat().st_ino, True) for folder in target.parents[:4]]
    assert synced == [(target.stat().st_ino, False), *folders]


async def test_deleting_prunes_emptied_folders(store, tmp_path):
    await put(store, KEY)
    await put(store, "assets/other/job_2/x")
    await store.delete([KEY])
    assert os.listdir(tmp_path / "assets") == ["other"]
    await store.delete(["assets/other/job_2/x"])
    assert os.listdir(tmp_path) == [".unfinished"]


async def test_a_put_remakes_a_folder_that_is_pruned_under_it(store, monkeypatch):
    rename = os.rename

    def prune_first(draft, target):
        monkeypatch.setattr(os, "rename", rename)
        os.removedirs(os.path.dirname(target))
        rename(draft, target)

    monkeypatch.setattr(os, "rename", prune_first)
    await put(store, KEY)
    assert await read(store, KEY) == b"data"


async def test_a_failed_write_is_unavailable_and_leaves_nothing(store, tmp_path):
    (tmp_path / "assets").write_text("in the way")
    with pytest.raises(Unavailable, match="Not a directory"):
        await put(store, KEY)
    assert os.listdir(tmp_path / ".unfinished") == []


async def test_deletes_do_not_disturb_puts_in_the_same_folder(store):
    async def churn(key):
        for _ in range(25):
            await put(store, key, key.encode())
            assert await read(store, key) == key.encode()
            await store.delete([key])

    await asyncio.gather(*(churn(f"{KEY}{number}") for number in range(4)))
    assert await keys(store) == []


async def test_a_folder_is_no_object(store):
    await put(store, KEY)
    with pytest.raises(ObjectMissing):
        await read(store, "assets/default")


async def test_a_put_does_not_make_a_missing_store(store_at, tmp_path):
    with pytest.raises(Unavailable, match="jobrelay migrate"):
        await put(store_at(url=(tmp_path / "unmounted").as_uri()), KEY)
    assert os.listdir(tmp_path) == []
