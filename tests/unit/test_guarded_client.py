"""`NotSent` lets a paid create be sent again, so it must never be said of a request that arrived."""

import asyncio
import socket
from contextlib import asynccontextmanager, suppress

import httpx
import psutil
import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from jobrelay.net.hosts import HostRules
from jobrelay.net.http import (
    REDIRECTS_MAX,
    BodyUnavailable,
    CallFailed,
    GuardedClient,
    HostRefused,
    NotSent,
    Upload,
    same_origin,
)
from jobrelay.net.sse import server_events
from jobrelay.net.urls import parse_url
from jobrelay.schemas.errors import Refusal, Unavailable
from tests.support.endpoint import Endpoint
from tests.support.waiting import eventually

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
        except asyncio.IncompleteReadError:
            pass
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


async def test_a_request_that_was_held_up_does_not_land_after_its_call_has_failed():
    """A server that takes no bytes stands for a partition, or for a full queue of connections."""
    body = bytes(200_000)
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        address = server.getsockname()
        async with guarded(seconds=0.5) as client:
            with pytest.raises(CallFailed):
                await client.call("POST", f"http://127.0.0.1:{address[1]}", {}, body, bytes_max=100)
        await eventually(lambda: all(it.raddr != address for it in psutil.net_connections("tcp4")), 20)
        received = 0
        with server.accept()[0] as connection, suppress(ConnectionResetError):
            while chunk := connection.recv(len(body)):
                received += len(chunk)
    assert received < len(body)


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


def file_whose_store_fails(error, *, after):
    async def chunks():
        yield after
        raise error

    return Upload(chunks(), len(b"<body>"))


@pytest.mark.parametrize(
    ("error", "raised"), [(Unavailable("The store is down"), BodyUnavailable), (Refusal(400, "gone", "Gone."), Refusal)]
)
async def test_a_body_that_its_source_cuts_short_is_not_uncertain(error, raised):
    async with raw_server(OK) as (url, arrived), guarded() as client:
        with pytest.raises(raised, match=str(error)):
            await client.call("POST", url, {}, file_whose_store_fails(error, after=b"<bo"), bytes_max=100)
    assert arrived == []


async def test_a_source_that_fails_after_its_last_byte_spoils_nothing():
    body = file_whose_store_fails(Unavailable("The store is down"), after=b"<body>")
    async with raw_server(OK) as (url, arrived), guarded() as client:
        assert (await client.call("POST", url, {}, body, bytes_max=100)).body == b"ok" and len(arrived) == 1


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


@given(st.lists(st.sampled_from([*"/?#&=+;:@ a~é|[]{}<\\%", "%2F", "%2f", "%7E", "%zz", "/../x", "/./x"])).map("".join))
def test_a_link_is_sent_as_another_client_would_send_it_so_that_its_signature_holds(rest):
    url = f"https://Files.test:443/a/b/c{rest}"
    assert parse_url(url).raw_path_qs == httpx.URL(url).raw_path.decode().removesuffix("?" * is_query_empty(url))


def is_query_empty(url):
    return not url.partition("#")[0].partition("?")[2]


@pytest.mark.parametrize(
    ("url", "host"),
    [
        ("https://A.test/x", "a.test"),
        ("https://a.test@b.test/", "b.test"),
        ("https://a.test:1@x@b.test:8443/", "b.test"),
        ("https://a.test?@b.test/", "a.test"),
        ("https://a.test#@b.test/", "a.test"),
        ("https://bücher.test/", "xn--bcher-kva.test"),
        ("https://[2001:DB8::1]:8443/", "2001:db8::1"),
        ("https://a.test//b.test/", "a.test"),
    ],
)
def test_the_host_that_is_checked_is_the_host_that_is_called(url, host):
    target = GuardedClient(HostRules([host]), 1).check(url)
    assert (target.raw_host, target.user, target.password) == (host, None, None)


@pytest.mark.parametrize(
    "url",
    [
        "",
        "a.test/x",
        "//a.test/",
        "https:///a.test",
        "https:a.test",
        "https://:1/",
        "https://a.test:x/",
        "https://[a]/",
        "https://a.test/\r\nx: y",
        "https://a\t.test/",
        "https://a.test/\ud800",
        "https://xn--0.test/",
    ],
    ids=ascii,
)
def test_a_url_without_a_valid_host_and_path_is_refused(url):
    with pytest.raises(HostRefused):
        GuardedClient(HostRules(any_https=True), 1).check(url)


def test_an_origin_is_its_scheme_host_and_port():
    others = ["https://A.test:443/y", "http://a.test/", "https://a.test:444/", "https://a.test@b.test/", "https://["]
    assert [it for it in others if same_origin("https://a.test/x", it)] == others[:1]


async def test_headers_are_found_in_any_case_and_can_be_stored():
    reply = OK.replace(b"\r\n\r\n", b"\r\nX-Name: caf\xe9\r\nx-name: caf\xc3\xa9\r\n\r\n")
    async with raw_server(reply) as (url, _), guarded() as client:
        assert (await create(client, url)).headers["X-NAME"] == "café, café"


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"], ids=ascii)
@pytest.mark.parametrize("size", [1, 2, 1000])
async def test_server_sent_events_are_read_however_they_are_cut(line_end, size):
    text = ": hi\n\nevent: output\nid: 1\ndata:  é\ndata\ndata:a:b\n\ndata: x\n\nevent: done\n\ndata: cut\n"
    stream = text.replace("\n", line_end).encode()

    async def chunks():
        for start in range(0, len(stream), size):
            yield stream[start : start + size]

    assert [it async for it in server_events(chunks())] == [("output", " é\n\na:b"), ("message", "x"), ("done", "")]


async def test_a_reply_that_is_no_stream_of_events_fails_the_call():
    async with Endpoint(redirect) as host, guarded() as client:
        with pytest.raises(CallFailed, match="answered 200, and not with a stream"):
            await anext(client.events(f"{host.url}/file"))
