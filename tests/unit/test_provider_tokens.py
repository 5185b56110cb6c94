"""Accounts that are called with a signed JWT or an OAuth token."""

import asyncio
import json
import time
from base64 import b64decode
from types import SimpleNamespace
from urllib.parse import parse_qsl

import jwt
import pytest
from aiohttp import web

from jobrelay.adapters.http_provider import tokens
from jobrelay.adapters.types import NotNow, Order, ProviderJob
from jobrelay.net.http import NotSent
from tests.support.described import described

CALLS = 'kind = "http"\ncreate = "POST /jobs"\nstatus = "GET /jobs/{id}"\nstates.completed = "done"\n'
CLIENT = CALLS + 'oauth = { token_url = "ORIGIN/token", client_id = "app", client_secret = "s:/t", scope = "a b" }'
JOB = ProviderJob("1", "m")


class Provider:
    """It accepts only its newest token, and gives a new refresh token with each."""

    def __init__(self):
        self.forms, self.valid = [], None

    async def __call__(self, request):
        if request.path == "/token":
            self.forms.append(dict(parse_qsl(await request.text())))
            self.valid = f"t{len(self.forms)}"
            return web.json_response({"access_token": self.valid, "expires_in": 600, "refresh_token": f"r{self.valid}"})
        if request.headers.get("Authorization") != f"Bearer {self.valid}":
            return web.json_response({"error": f"{request.headers.get('Authorization')} is not valid"}, status=401)
        return web.json_response({"id": "1", "status": "done"})


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(ahead=0, time=lambda: time.time() + clock.ahead)
    monkeypatch.setattr(tokens, "time", clock)
    return clock


async def test_a_jwt_is_signed_once_and_again_before_it_expires(tmp_path, clock):
    async def answer(_):
        return web.json_response({"status": "done"})

    text = CALLS + f'jwt = {{ issuer = "me", key = "{"k" * 32}", key_id = "7", claims = {{ sub = "you" }} }}'
    async with described(tmp_path, text, answer) as (adapter, server):
        for clock.ahead in (0, 600, 1700):
            await adapter.read(JOB)
    first, second, third = (headers["Authorization"].removeprefix("Bearer ") for _, headers, _ in server.requests)
    claims = jwt.decode(first, "k" * 32, ["HS256"], issuer="me", subject="you")
    assert first == second != third and jwt.get_unverified_header(first)["kid"] == "7"
    assert claims["exp"] - claims["iat"] == 1800 + tokens.BACKDATE_SECONDS


async def test_calls_share_one_token_and_a_revoked_one_is_replaced(tmp_path):
    provider = Provider()
    async with described(tmp_path, CLIENT, provider) as (adapter, server):
        await asyncio.gather(*(adapter.read(JOB) for _ in range(20)))
        assert provider.forms == [{"grant_type": "client_credentials", "scope": "a b"}]
        assert b64decode(server.requests[0][1]["Authorization"].removeprefix("Basic ")) == b"app:s%3A%2Ft"
        provider.valid = None
        with pytest.raises(NotNow, match=r"Bearer \*\*\* is not valid"):
            await adapter.read(JOB)
        assert await adapter.check_key() and len(provider.forms) == 2
        assert (await adapter.read(JOB)).observation.state == "completed"


async def test_a_users_google_file_refreshes_with_the_newest_refresh_token(tmp_path, clock):
    user = {"client_id": "app", "client_secret": "s", "refresh_token": "r0"}
    (tmp_path / "user.json").write_text(json.dumps({"type": "authorized_user", **user}))
    provider, text = Provider(), CALLS + 'google_key_file = "user.json"\noauth.token_url = "ORIGIN/token"'
    async with described(tmp_path, text, provider) as (adapter, _):
        for clock.ahead in (0, 590):
            await adapter.read(JOB)
    assert provider.forms == [user | {"grant_type": "refresh_token", "refresh_token": it} for it in ("r0", "rt1")]


async def test_a_process_that_only_downloads_gets_a_token_too(tmp_path):
    async with (
        described(tmp_path, CLIENT, Provider()) as (adapter, server),
        adapter.api_downloads.download(f"{server.url}/file", {}, adapter.key_headers) as response,
    ):
        assert response.status == 200


@pytest.mark.parametrize(
    ("status", "body", "failure", "words"),
    [
        (400, '{"error": "invalid_grant", "error_description": "s:/t is wrong."}', NotNow, r"\*\*\* is wrong"),
        (503, "<html>", NotSent, "503"),
        (200, "[]", NotNow, "200"),
        (200, '{"access_token": "a\\nb"}', NotNow, "200"),
    ],
)
async def test_a_create_without_a_token_is_not_sent(tmp_path, status, body, failure, words):
    async def answer(_):
        return web.Response(status=status, text=body)

    async with described(tmp_path, CLIENT, answer) as (adapter, server):
        with pytest.raises(failure, match=words):
            await adapter.create(Order("m", "{}", "job-1"))
    assert [path for path, _, _ in server.requests] == ["/token"]
