import os
import signal
import traceback

import psutil
import pytest
import urllib3

from jobrelay.schemas.errors import SettingsError, Unavailable
from jobrelay.storage import s3_client
from tests.storage.helpers import KEY, keys, put, read, source, until
from tests.support.s3 import LocalS3


@pytest.fixture
def own_server(tmp_path):
    server = LocalS3(tmp_path)
    server.start()
    yield server
    server.kill()


async def test_objects_lie_under_the_prefix_with_their_type(s3_server, bucket, store_at):
    store = store_at(**s3_server.settings(f"{bucket}/team/"))
    await store.prepare()
    await put(store, "inbox/small")
    await put(store, "inbox/large", bytes(store.block_bytes + 1))
    await store.put("inbox/odd", source(b"x"), "image/☃\r\n")
    client = s3_server.client()
    types = [client.stat_object(bucket, f"team/inbox/{name}").content_type for name in ("small", "large", "odd")]
    assert types == ["image/png", "image/png", "application/octet-stream"]


async def test_an_odd_name_and_an_empty_object_are_stored(s3_server, bucket, store_at):
    store = store_at(**s3_server.settings(bucket))
    await store.prepare()
    await put(store, "assets/ü &+%20", b"second")
    await put(store, "assets/empty", b"")
    assert await keys(store) == ["assets/empty", "assets/ü &+%20"]
    assert await read(store, "assets/ü &+%20") == b"second"
    assert s3_server.client().stat_object(bucket, "assets/empty").content_type == "image/png"


async def test_a_small_put_is_one_request(s3_server, bucket, store_at, monkeypatch):
    store = store_at(**{**s3_server.settings(bucket), "region": None})
    await store.prepare()
    methods = []
    urlopen = urllib3.PoolManager.urlopen

    def counted(pool, method, *arguments, **options):
        methods.append(method)
        return urlopen(pool, method, *arguments, **options)

    monkeypatch.setattr(urllib3.PoolManager, "urlopen", counted)
    await store.put(KEY, source(bytes(32768), bytes(32768)), "image/png")
    assert methods == ["PUT"]


async def test_a_wrong_key_is_named_and_not_shown(s3_server, bucket, store_at):
    wrong = "not-the-secret"
    store = store_at(**{**s3_server.settings(bucket), "secret_key": wrong})
    with pytest.raises(Unavailable, match="SignatureDoesNotMatch") as raised:
        await put(store, KEY)
    shown = "".join(traceback.format_exception(raised.value))
    assert wrong not in shown
    assert s3_server.access_key not in shown


async def test_a_dead_server_is_unavailable_until_it_is_back(own_server, bucket, store_at):
    store = store_at(**own_server.settings(bucket))
    await store.prepare()
    await put(store, KEY)
    own_server.kill()
    for call in (store.check(), put(store, KEY), read(store, KEY), keys(store), store.delete([KEY])):
        with pytest.raises(Unavailable, match=bucket):
            await call
    own_server.start()
    assert await read(store, KEY) == b"data"


async def test_a_hung_server_times_out(own_server, bucket, store_at, monkeypatch):
    monkeypatch.setattr(s3_client, "TIMEOUT_SECONDS", 0.2)
    store = store_at(**own_server.settings(bucket))
    os.kill(own_server.pid, signal.SIGSTOP)
    await until(lambda: psutil.Process(own_server.pid).status() == psutil.STATUS_STOPPED)
    with pytest.raises(Unavailable, match="Timeout"):
        await put(store, KEY)


@pytest.mark.parametrize("given_in", ["variables", "file", "neither"])
async def test_the_aws_credential_chain(s3_server, bucket, store_at, tmp_path, monkeypatch, given_in):
    # The chain's last step would ask the machine's metadata service, so an empty step stands in for it.
    monkeypatch.setattr(s3_client, "IamAwsProvider", lambda **options: s3_client.ChainedProvider([]))
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    if given_in == "variables":
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", s3_server.access_key)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", s3_server.secret_key)
    if given_in == "file":
        (tmp_path / "credentials").write_text(
            f"[default]\naws_access_key_id={s3_server.access_key}\naws_secret_access_key={s3_server.secret_key}"
        )
    store = store_at(url=f"s3://{bucket}", endpoint=s3_server.endpoint)
    if given_in == "neither":
        with pytest.raises(Unavailable, match=r"storage\.access_key"):
            await store.prepare()
    else:
        await store.prepare()
        assert await keys(store) == []


@pytest.mark.parametrize(
    ("wrong", "named"),
    [
        ({"url": "s3://key:secret@host"}, "storage.url"),
        ({"endpoint": "http://127.0.0.1/s3"}, "storage.endpoint"),
    ],
)
async def test_bad_settings_are_named(s3_server, bucket, store_at, wrong, named):
    with pytest.raises(SettingsError, match=named):
        store_at(**{**s3_server.settings(bucket), **wrong})
