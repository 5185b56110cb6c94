"""Deleting from buckets that keep versions, and with keys that have no rights to versions."""

import io

import pytest
from aiohttp import web
from minio import MinioAdmin
from minio.credentials import StaticProvider
from minio.versioningconfig import VersioningConfig

from jobrelay.operations.doctor.store import check_store
from jobrelay.schemas.errors import Unavailable
from tests.storage.helpers import KEY, keys, put, read
from tests.support.endpoint import Endpoint
from tests.support.values import settings_with

FOLDER = "assets/default/job_1/"
LIST, DELETE = "s3:ListBucketVersions", "s3:DeleteObjectVersion"


@pytest.fixture
def client(s3_server, bucket):
    client = s3_server.client()
    client.make_bucket(bucket)
    return client


def versions(client, bucket):
    return sorted(it.object_name for it in client.list_objects(bucket, recursive=True, include_version=True))


@pytest.fixture
async def lacking(s3_server, bucket):
    """The settings of a key that lacks one right."""

    async def no_version_lists(request):
        # MinIO lets s3:ListBucket stand for s3:ListBucketVersions, and AWS does not.
        if "versions" in request.query:
            error = f"<Error><Code>{lists.code}</Code></Error>"
            return web.Response(status=403, text=error, content_type="application/xml")
        url, body = s3_server.endpoint + request.raw_path, await request.read()
        answer = client._http.request(request.method, url, body=body, headers=dict(request.headers))
        return web.Response(status=answer.status, body=answer.data, headers=dict(answer.headers))

    def settings(right, code="AccessDenied"):
        if right == LIST:
            lists.code = code
            return s3_server.settings(bucket) | {"endpoint": lists.url}
        root = StaticProvider(s3_server.access_key, s3_server.secret_key)
        admin = MinioAdmin(endpoint=s3_server.endpoint.removeprefix("http://"), credentials=root, secure=False)
        rules = [("Allow", "s3:*"), ("Deny", right)]
        statements = [{"Effect": it, "Action": [action], "Resource": ["arn:aws:s3:::*"]} for it, action in rules]
        admin.policy_add(bucket, policy={"Version": "2012-10-17", "Statement": statements})
        admin.user_add(bucket, s3_server.secret_key)
        admin.policy_set(bucket, user=bucket)
        return s3_server.settings(bucket) | {"access_key": bucket}

    client = s3_server.client()
    async with Endpoint(no_version_lists) as lists:
        yield settings


@pytest.mark.parametrize("status", ["Enabled", "Suspended"])
async def test_every_version_and_marker_goes_and_nothing_else(s3_server, client, bucket, store_at, status):
    store = store_at(**s3_server.settings(f"{bucket}/team"))
    for name in ("early", "rewritten"):
        await put(store, FOLDER + name)
    client.set_bucket_versioning(bucket, VersioningConfig("Enabled"))
    for name in ("rewritten", "twice +é", "twice +é", "hidden", "kept", "one", "one", "one-more"):
        await put(store, FOLDER + name)
    await put(store, "assets/default/job_10/other")
    client.remove_object(bucket, f"team/{FOLDER}hidden")
    client.set_bucket_versioning(bucket, VersioningConfig(status))
    await put(store, FOLDER + "late")

    await store.delete([FOLDER + "one", FOLDER + "never"])
    assert [name for name in versions(client, bucket) if "one" in name or "never" in name] == [f"team/{FOLDER}one-more"]
    await store.clear(FOLDER, keep={FOLDER + "kept"})
    assert versions(client, bucket) == [f"team/{FOLDER}kept", "team/assets/default/job_10/other"]


@pytest.mark.long
async def test_more_versions_than_a_page_holds(s3_server, client, bucket, store_at):
    client.set_bucket_versioning(bucket, VersioningConfig("Enabled"))
    for number in range(1100):
        client.put_object(bucket, f"{FOLDER}{number % 300}", io.BytesIO(b"x"), 1)
    await store_at(**s3_server.settings(bucket)).clear(FOLDER)
    assert versions(client, bucket) == []


@pytest.mark.parametrize(("right", "code"), [(LIST, "AccessDenied"), (LIST, "NotImplemented"), (DELETE, None)])
async def test_an_unversioned_bucket_needs_no_rights_to_versions(client, bucket, store_at, lacking, right, code):
    settings = lacking(right, code)
    store = store_at(**settings)
    for name in ("a", "b", "c"):
        await put(store, FOLDER + name)
    await store.delete([FOLDER + "a"])
    await store.clear(FOLDER, keep={FOLDER + "c"})
    assert [it.status async for it in check_store(settings_with(storage=settings))] == ["ok"]
    assert versions(client, bucket) == await keys(store) == [FOLDER + "c"]


@pytest.mark.parametrize("right", [LIST, DELETE])
async def test_a_versioned_bucket_names_the_missing_rights_at_every_try(
    s3_server, client, bucket, store_at, lacking, right
):
    client.set_bucket_versioning(bucket, VersioningConfig("Enabled"))
    settings = lacking(right)
    store = store_at(**settings)
    await put(store, KEY)
    for _ in range(2):
        with pytest.raises(Unavailable, match=f"keeps versions.*{right}"):
            await store.clear(FOLDER)
    assert await read(store, KEY) == b"data"
    await store_at(**s3_server.settings(bucket)).clear(FOLDER)
    assert versions(client, bucket) == []

    (finding,) = [it async for it in check_store(settings_with(storage=settings))]
    assert finding.status == "failed" and right in finding.fix
