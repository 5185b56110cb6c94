"""What both stores do."""

import asyncio
import hashlib
import random
import threading
import tracemalloc

import pytest

from jobrelay.schemas.errors import Unavailable
from jobrelay.settings import MIB
from jobrelay.storage import threaded
from jobrelay.storage.base import InvalidKey, ObjectMissing
from tests.storage.helpers import KEY, keys, put, read, source, until

OTHER_KEY = KEY.replace("job_1", "job_11")


@pytest.fixture(params=["directory", "s3"])
def place(request, tmp_path, bucket):
    """A store's settings, and a way to list its unfinished uploads."""
    if request.param == "directory":
        root = tmp_path / "the 100% store"
        return {"url": root.as_uri()}, lambda: set(root.glob(".unfinished/*"))
    server = request.getfixturevalue("s3_server")

    client = server.client()

    def uploads():
        # MinIO lists uploads only by their exact name.
        names = [f"some/prefix/{key}" for key in (KEY, OTHER_KEY)]
        return {
            each.upload_id for name in names for each in client._list_multipart_uploads(bucket, prefix=name).uploads
        }

    return server.settings(f"{bucket}/some/prefix"), uploads


@pytest.fixture
def unfinished(place):
    return place[1]


@pytest.fixture
async def store(place, store_at):
    store = store_at(**place[0])
    await store.prepare()
    return store


@pytest.fixture
async def one_thread_store(place, store_at, monkeypatch):
    monkeypatch.setattr(threaded, "THREADS", 1)
    store = store_at(**place[0])
    await store.prepare()
    return store


async def stalled_put(store, key, resume, size):
    async def chunks():
        yield bytes(size)
        await resume.wait()

    await store.put(key, chunks(), "video/mp4")


async def test_an_unprepared_store_names_migrate_and_is_not_taken_for_empty(place, store_at):
    store = store_at(**place[0])
    for call in (store.check(), read(store, KEY), keys(store), store.delete([KEY])):
        with pytest.raises(Unavailable, match="jobrelay migrate"):
            await call


async def test_prepare_can_race_and_repeat(place, store_at):
    store = store_at(**place[0])
    await asyncio.gather(store.prepare(), store.prepare(), store.prepare())
    await put(store, KEY)
    await store.prepare()
    await store.check()
    assert await read(store, KEY) == b"data"


@pytest.mark.parametrize(("blocks", "extra"), [(0, 0), (0, 65536), (1, 0), (1, 1), (2, 0)])
@pytest.mark.parametrize("chunk_bytes", [100_003, 64 * MIB])
async def test_bytes_come_back_unchanged(store, unfinished, blocks, extra, chunk_bytes):
    data = random.Random(1).randbytes(blocks * store.block_bytes + extra)
    chunks = [data[at : at + chunk_bytes] for at in range(0, len(data), chunk_bytes)]
    await store.put(KEY, source(b"", *chunks, b""), "application/octet-stream")
    assert hashlib.sha256(await read(store, KEY)).digest() == hashlib.sha256(data).digest()
    assert not unfinished()


async def test_ranges(store):
    await put(store, KEY, b"0123456789")
    spans = [(0, 3), (4, None), (9, 1), (8, 50), (3, 0), (0, 0), (10, None), (99, 5)]
    assert [await read(store, KEY, *span) for span in spans] == [b"012", b"456789", b"9", b"89", *[b""] * 4]


@pytest.mark.parametrize("key", ["assets/other", f"{KEY}/below"])
async def test_a_missing_object(store, key):
    await put(store, KEY)
    with pytest.raises(ObjectMissing):
        await read(store, key)
    with pytest.raises(ObjectMissing):
        await read(store, key, 0, 0)


async def test_listing_and_deleting(store, monkeypatch):
    monkeypatch.setattr(threaded, "KEYS_PER_STEP", 2)
    names = ["assets/a/job_1/x", "assets/a/job_1/y +é%41", "assets/a/job_2/x", "assets/ab/job_3/x", "inbox/f"]
    for name in names:
        await put(store, name)
    assert await keys(store) == names[:4]
    assert await keys(store, "assets/a/") == names[:3]
    assert await keys(store, "assets/none/") == []
    await store.delete([])
    await store.delete([names[1], names[2], "assets/never/there"])
    assert await keys(store) == [names[0], names[3]]


@pytest.mark.parametrize("key", ["../x", "assets/../../x", "/x", "a//b", "", "a\0", ".unfinished/x"])
async def test_keys_that_leave_the_store_are_refused(store, key):
    calls = [put(store, key), read(store, key), keys(store, f"{key}/")]
    for call in [*calls, store.delete([key]), store.discard_unfinished(key)]:
        with pytest.raises(InvalidKey):
            await call


@pytest.mark.parametrize("blocks", [0, 2])
async def test_an_error_of_the_source_passes_through_and_leaves_nothing(store, unfinished, blocks):
    error = ConnectionResetError("the download broke")

    async def chunks():
        yield bytes(blocks * store.block_bytes + 1)
        raise error

    with pytest.raises(ConnectionResetError) as raised:
        await store.put(KEY, chunks(), "video/mp4")
    assert raised.value is error
    assert await keys(store) == []
    assert not unfinished()


async def test_an_unfinished_put_is_unlisted_and_cancelling_it_leaves_nothing(store, unfinished):
    task = asyncio.create_task(stalled_put(store, KEY, asyncio.Event(), store.block_bytes + 1))
    await until(unfinished)
    assert await keys(store) == []
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert not unfinished()


@pytest.mark.parametrize(("key", "kept"), [(KEY, []), ("inbox/abc", ["inbox/abc"])])
async def test_a_put_cancelled_in_its_last_write_is_taken_back_unless_shared(store, monkeypatch, key, kept):
    writing, cancelled = threading.Event(), threading.Event()
    write = threaded._write

    def held_write(*arguments):
        writing.set()
        cancelled.wait(30)
        write(*arguments)

    monkeypatch.setattr(threaded, "_write", held_write)
    task = asyncio.create_task(put(store, key))
    await until(writing.is_set)
    task.cancel()
    cancelled.set()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert await keys(store) + await keys(store, "inbox/") == kept


async def test_discarding_removes_the_unfinished_puts_of_that_folder_alone(one_thread_store, unfinished):
    store = one_thread_store  # so that no write is under way, as after a kill
    resume = asyncio.Event()
    size = store.block_bytes + 1
    doomed, spared = (asyncio.create_task(stalled_put(store, key, resume, size)) for key in (KEY, OTHER_KEY))
    await until(lambda: len(unfinished()) == 2)
    await store.discard_unfinished("assets/default/job_1/")
    resume.set()
    with pytest.raises(Unavailable):
        await doomed
    await spared
    assert await keys(store) == [OTHER_KEY]


async def test_stalled_sources_and_readers_hold_no_thread(one_thread_store, unfinished):
    store = one_thread_store
    await put(store, "inbox/large", bytes(3 * MIB))
    reader = store.read("inbox/large")
    await anext(reader)
    resume = asyncio.Event()
    sizes = {"assets/small": 1, OTHER_KEY: store.block_bytes + 1}
    stalled = [asyncio.create_task(stalled_put(store, key, resume, size)) for key, size in sizes.items()]
    await until(unfinished)
    await put(store, KEY)
    assert await keys(store) == [KEY]
    resume.set()
    await asyncio.gather(*stalled, reader.aclose())


async def test_calls_that_wait_too_long_for_a_thread_fail(store, monkeypatch):
    monkeypatch.setattr(threaded, "QUEUE_SECONDS_MAX", -1)
    with pytest.raises(Unavailable, match="too slow"):
        await put(store, KEY)


async def test_memory_is_flat_in_the_size_of_the_object(store):
    tracemalloc.start()
    try:
        await store.put(KEY, (bytes(MIB) async for _ in source(*range(96))), "video/mp4")
        size = sum([len(block) async for block in store.read(KEY)])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert size == 96 * MIB
    assert peak < 40 * MIB
