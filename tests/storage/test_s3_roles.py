"""Credentials from an IAM role. One server on loopback stands in for AWS's credential services and for the bucket."""

import os
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
import urllib3
from aiohttp import web
from aiohttp.test_utils import TestServer

from jobrelay.schemas.errors import Unavailable

ROLES = "/latest/meta-data/iam/security-credentials/"
STS_ANSWER = """<AssumeRoleWithWebIdentityResponse xmlns="https://sts.amazonaws.com/doc/2011-06-15/">
<AssumeRoleWithWebIdentityResult><Credentials><AccessKeyId>{AccessKeyId}</AccessKeyId>
<SecretAccessKey>{SecretAccessKey}</SecretAccessKey><SessionToken>{Token}</SessionToken>
<Expiration>{Expiration}</Expiration></Credentials></AssumeRoleWithWebIdentityResult>
</AssumeRoleWithWebIdentityResponse>"""


@pytest.fixture
async def aws(tmp_path, monkeypatch):
    state = SimpleNamespace(issued=0, lifetime=timedelta(0), signed_with=[])

    def issue():
        state.issued += 1
        expires = f"{datetime.now(UTC) + state.lifetime:%Y-%m-%dT%H:%M:%SZ}"
        return {"AccessKeyId": "key", "SecretAccessKey": "secret", "Token": str(state.issued), "Expiration": expires}

    async def answer(request):
        headers, path = request.headers, request.path
        if path == "/bucket" and "Credential=key/" in headers["Authorization"]:
            state.signed_with.append(headers["X-Amz-Security-Token"])
            return web.Response()
        if (request.query.get("WebIdentityToken"), request.query.get("RoleArn")) == ("proof", "arn:role"):
            return web.Response(text=STS_ANSWER.format(**issue()))
        if path == "/container" and headers.get("Authorization") == "proof":
            return web.json_response(issue())
        if (request.method, path) == ("PUT", "/latest/api/token"):
            return web.Response(text="session")
        if path.startswith(ROLES) and headers.get("X-aws-ec2-metadata-token") == "session":
            return web.Response(text="role") if path == ROLES else web.json_response(issue())
        return web.Response(status=403)

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", answer)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "none"))
    (tmp_path / "proof").write_text("proof")
    async with TestServer(app, host="127.0.0.1") as server:
        state.url, state.folder = f"http://127.0.0.1:{server.port}", tmp_path
        urlopen = urllib3.PoolManager.urlopen

        def only_here(pool, method, url, *arguments, **options):
            assert url.startswith(state.url), "Not even a bug may reach a real metadata service."
            return urlopen(pool, method, url, *arguments, **options)

        monkeypatch.setattr(urllib3.PoolManager, "urlopen", only_here)
        yield state


def store_with(variables, aws, store_at, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(f"AWS_{name}", value.format(url=aws.url, folder=aws.folder))
    return store_at(url="s3://bucket", endpoint=aws.url, region="us-east-1")


@pytest.mark.parametrize(
    "variables",
    [
        {"WEB_IDENTITY_TOKEN_FILE": "{folder}/proof", "ROLE_ARN": "arn:role", "ENDPOINT_URL_STS": "{url}"},
        {"CONTAINER_CREDENTIALS_FULL_URI": "{url}/container", "CONTAINER_AUTHORIZATION_TOKEN_FILE": "{folder}/proof"},
        {"EC2_METADATA_SERVICE_ENDPOINT": "{url}/"},
    ],
    ids=["web identity", "container", "instance"],
)
async def test_a_role_is_used_and_renewed_only_when_it_expires(aws, store_at, monkeypatch, variables):
    store = store_with(variables, aws, store_at, monkeypatch)
    await store.check()
    aws.lifetime = timedelta(hours=1)
    await store.check()
    await store.check()
    assert aws.signed_with == ["1", "2", "2"]


async def test_the_instance_is_not_asked_if_that_is_disabled(aws, store_at, monkeypatch):
    variables = {"EC2_METADATA_SERVICE_ENDPOINT": "{url}", "EC2_METADATA_DISABLED": "true"}
    with pytest.raises(Unavailable, match="Found no S3 credentials"):
        await store_with(variables, aws, store_at, monkeypatch).check()
    assert aws.issued == 0
