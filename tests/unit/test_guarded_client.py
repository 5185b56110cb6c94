"""`NotSent` lets a paid create be sent again, so it must never be said of a request that arrived."""

import asyncio
import socket
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from jobrelay.net.hosts import HostRules
from jobrelay.net.http import REDIRECTS_MAX, CallFailed, GuardedClient, HostRefused, NotSent
from tests.support.endpoint import Endpoint

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"


@asynccontextmanager
async def guarded(hosts=("127.0.0.1",), seconds=30):
    client = GuardedClient(HostRules(hosts), seconds)
    try:
        yield client
    finally:
        await client.close()


def create(client, url):
    return client.call("POST", f"{url}/create?token=secret", {"Authorization": "key"}, b"<body>", bytes_max=100)


@asynccontextmanager
async def raw_server(*replies, then="close"):
    """Answers each request with the next of `replies`, and after the last one closes or stays silent."""
    arrived = []

    async def serve(reader, writer):
        try:
            while len(arrived) < len(replies):
                arrived.append(await reader.readuntil(b"<body>"))
                writer.write(replies[len(arrived) - 1])
            if then == "silence":
                await reader.read()
        finally:
            writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", arrived


async def test_a_refused_connection_is_not_sent():
    with socket.socket() as bound_but_not_listening:
        bound_but_not_listening.bind(("127.0.0.1", 0))
        async with guarded() as client:
            with pytest.raises(NotSent, match="cannot connect"):
                await create(client, f"http://127.0.0.1:{bound_but_not_listening.getsockname()[1]}")


async def test_a_failed_tls_handshake_is_not_sent():
    async with Endpoint(None) as plain, guarded() as client:
        with pytest.raises(NotSent):
            await create(client, plain.url.replace("http:", "https:"))
    assert not any(path == "/create" for path, _, _ in plain.requests)


@pytest.mark.parametrize(
    ("reply", "then"),
    [
        (b"", "close"),
        (b"", "silence"),
        (b"not HTTP\r\n\r\n", "close"),
        (OK[:20], "close"),
        (OK[:-1], "close"),
        (OK[:-1], "silence"),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nok\r\n", "close"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 101\r\n\r\n" + bytes(101), "close"),
    ],
    ids=lambda value: ascii(value)[-24:],
)
async def test_a_request_that_arrived_without_a_whole_reply_is_uncertain_and_is_not_repeated(reply, then):
    async with raw_server(reply, then=then) as (url, arrived), guarded(seconds=0.5 if then == "silence" else 30) as it:
        with pytest.raises(CallFailed) as failure:
            await create(it, url)
    assert not isinstance(failure.value, NotSent) and len(arrived) == 1 and "secret" not in str(failure.value)


async def test_a_kept_connection_that_breaks_is_uncertain_too():
    async with raw_server(OK, b"") as (url, arrived), guarded() as client:
        assert (await create(client, url)).body == b"ok"
        with pytest.raises(CallFailed) as failure:
            await create(client, url)
    assert not isinstance(failure.value, NotSent) and len(arrived) == 2


async def redirect(request):
    """`/N` takes N more hops, and `?to=` names the next one."""
    hops = request.path.strip("/")
    if target := request.query.get("to") or (hops.isdigit() and int(hops) and str(int(hops) - 1)):
        headers = {"Location": target, "Set-Cookie": "session=1"}
        return web.Response(status=int(request.query.get("status", 302)), headers=headers)
    return web.Response(body=b"file")


async def fetch(client, url):
    async with client.download(url, {}) as response:
        return b"".join([chunk async for chunk in client.chunks(response)])


@pytest.mark.parametrize("status", [301, 302, 303, 307, 308])
async def test_a_download_follows_a_redirect_and_a_call_with_a_key_does_not(status):
    async with Endpoint(redirect) as first, Endpoint(redirect) as second, guarded() as client:
        url = f"{first.url}/?status={status}&to={second.url}/file"
        reply = await client.call("POST", url, {"Authorization": "key"}, b"{}", bytes_max=100)
        assert (reply.status, second.requests) == (status, [])
        assert await fetch(client, url) == b"file"
    assert not {"authorization", "cookie"} & {name.lower() for name in second.requests[0][1]}


async def test_redirects_are_bounded():
    async with Endpoint(redirect) as host, guarded() as client:
        assert await fetch(client, f"{host.url}/{REDIRECTS_MAX}") == b"file"
        with pytest.raises(CallFailed, match="redirects"):
            await fetch(client, f"{host.url}/{REDIRECTS_MAX + 1}")


@pytest.mark.parametrize(
    ("hosts", "target", "cause"),
    [
        (["127.0.0.1"], "http://localhost:{port}/file", "not an allowed host"),
        (["127.0.0.1"], "//localhost:{port}/file", "not an allowed host"),
        (["127.0.0.1"], "http://127.0.0.1@localhost:{port}/file", "not an allowed host"),
        (["127.0.0.1"], "ftp://127.0.0.1:{port}/file", "not an allowed host"),
        (["127.0.0.1"], "http://127.0.0.1:99999/file", "not valid"),
        (["127.0.0.1"], "http://127.0.0.1:0/file", "not valid"),
        (["127.0.0.1"], "http://a..b/file", "not valid"),
        (["127.0.0.1"], "http://[::1%é]/file", "not valid"),
        (["127.0.0.1", "*"], "http://localhost:{port}/file", "private address"),
    ],
)
async def test_a_redirect_is_checked_like_the_first_url(hosts, target, cause):
    async with Endpoint(redirect) as first, Endpoint(redirect) as second, guarded(hosts) as client:
        target = target.format(port=second.port)
        with pytest.raises(HostRefused, match=cause):
            await fetch(client, f"{first.url}/?to={target}")
        with pytest.raises(HostRefused, match=cause):
            await create(client, target)
    assert (len(first.requests), second.requests) == (1, [])
