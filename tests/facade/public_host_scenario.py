"""The part of `test_public_host.py` that runs inside the private network namespace."""

import asyncio
import ssl
from contextlib import asynccontextmanager

import pytest
import replicate
from aiohttp import web
from cryptography import x509
from replicate.exceptions import ModelError

from jobrelay.client import calls
from jobrelay.local.ports import LOOPBACK
from jobrelay.sim.png import Png
from tests.support.certificates import Authority
from tests.support.nodes import INSTALLED
from tests.support.public_host import ADDRESS, HOST, PRIVATE_HOST
from tests.support.relay import MODEL
from tests.support.tls_proxy import TlsProxy

IMAGE = Png("paid for", 300_000).read()
SIGNED = f"X-Amz-Credential=key%2F20261001%2Fauto&X-Amz-Expires=86400&X-Amz-Signature={'5c' * 32}"
FILES = [f"/provider-outputs/a/b?{SIGNED}", "/out/my song.png"]
REDIRECTS = {"/to-an-address.png": f"https://{LOOPBACK}/own.png", "/to-a-name.png": f"https://{PRIVATE_HOST}/own.png"}


class AuthorityForHosts(Authority):
    """Its certificates are good for the private server too, so that only the server's address can be refused."""

    def _certificate(self, name, key, extension):
        if isinstance(extension, x509.SubjectAlternativeName):
            extension = x509.SubjectAlternativeName([*extension, x509.DNSName(HOST), x509.DNSName(PRIVATE_HOST)])
        return super()._certificate(name, key, extension)


@asynccontextmanager
async def https_server(certificate, address, handle):
    """Serves on port 443, and gives the list of the requests that it gets."""
    requests = []

    async def record(request):
        requests.append(request)
        return await handle(request)

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*certificate)
    runner = web.ServerRunner(web.Server(record), shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, address, 443, ssl_context=context).start()
        yield requests
    finally:
        await runner.cleanup()


async def serve_image(request):
    if request.path in REDIRECTS:
        return web.Response(status=302, headers={"Location": REDIRECTS[request.path]})
    return web.Response(body=IMAGE, content_type="image/png")


async def test_run_on_default_settings(idle_relay, tmp_path, monkeypatch):
    relay, authority = idle_relay, AuthorityForHosts(tmp_path / "certificates")
    certificate = authority.issue("files")
    monkeypatch.setenv("SSL_CERT_FILE", str(authority.file))
    relay.configure({"providers.replicate.asset_hosts": None})
    assert not relay.settings.providers["replicate"].asset_hosts

    def run(path):
        client = replicate.Client(relay.api_key, base_url=f"{door.url}/replicate")
        file = client.run(MODEL, {"sim": {"output": f"https://{HOST}{path}"}})
        return file.url, file.read()

    async with (
        TlsProxy(relay.port, authority) as door,  # The SDK takes only an HTTPS link for a file.
        https_server(certificate, ADDRESS, serve_image) as public_requests,
        https_server(certificate, LOOPBACK, serve_image) as private_requests,
    ):
        relay.configure({"server.url": door.url})
        await relay.spawn(command=INSTALLED)  # Only a new interpreter reads SSL_CERT_FILE.
        for path in FILES:
            url, content = await asyncio.to_thread(run, path)
            assert url.startswith(f"{door.url}/") and content == IMAGE
        for path in REDIRECTS:
            with pytest.raises(ModelError, match="private"):
                await asyncio.to_thread(run, path)

    assert [it.raw_path for it in public_requests] == [path.replace(" ", "%20") for path in [*FILES, *REDIRECTS]]
    assert [it for it in public_requests if "Authorization" in it.headers or relay.sim.api_key in str(it.headers)] == []
    assert private_requests == []
    jobs = (await relay.client.send(calls.jobs())).items
    ends = sorted(job.error.code if job.error else job.state for job in jobs)
    assert ends == ["completed", "completed", "output_rejected", "output_rejected"]
