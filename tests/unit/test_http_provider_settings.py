import asyncio
import base64
import hmac
import re
import time
from functools import partial
from pathlib import Path

import pytest
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import given
from hypothesis import strategies as st

from jobrelay.adapters.http_provider.templates import method_and_path
from jobrelay.adapters.types import Order, ProviderJob
from jobrelay.net.http import CallFailed
from jobrelay.schemas.errors import Refusal, SettingsError
from jobrelay.settings.http_provider import Call
from tests.support.described import adapter_of
from tests.support.endpoint import Endpoint

ROOT = Path(__file__).parents[2]
ACME = re.search(r"```toml\n(.*?)```", (ROOT / "docs" / "http-providers.md").read_text(), re.DOTALL)[1]
ROUTE = '[[routes.film.targets]]\nprovider = "acme"\nmodel = "film"\n'


@pytest.fixture
def load(tmp_path):
    return partial(adapter_of, tmp_path)


def with_line(line):
    return ACME.replace("create =", f"{line}\ncreate =")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ACME.replace("cancel =", "cancle ="), "acme.cancle: no such setting. Did you mean cancel?"),
        (ACME.replace("output =", "outputs ="), "acme.reply.outputs: no such setting. Did you mean output?"),
        (ACME + 'keeps_seconds = "600"', "acme.states.keeps_seconds"),
        (ACME.replace("files =", "asset_hosts ="), "It belongs directly under [providers.acme]"),
        (ACME.replace('"$.state"', '"state"'), "acme.reply.status: must be a JSONPath"),
        (ACME.replace("GET /tasks/{id}", "/tasks/{id}"), "acme.status.call: must be a method and a path"),
        (ACME.replace("GET /tasks/{id}", "GET /tasks/{task_id}"), "acme.status holds {task_id}. It may hold"),
        (ACME.replace("GET /tasks/{id}", "GET /tasks"), "acme.status must hold {id}"),
        (ACME.replace('status = "GET /tasks/{id}"', ""), "needs either status"),
        (ACME.replace('completed = "DONE"', ""), "needs states.completed"),
        (ACME.replace('"STOPPED"', '"DONE"'), "lists the status 'DONE' twice"),
        (ACME.replace("canceled =", "cancelled ="), "acme.states.cancelled: Input should be 'queued'"),
        (ACME.replace("{api_key}", "KEY"), "acme.auth: must be a header"),
        (ACME.replace('api_key = "..."', ""), "acme.api_key is missing"),
        (ACME.replace("{model}", "{model}?hook={webhook_url}"), "needs a webhook section"),
        (ACME.replace('"http"', '"bfl"'), 'set kind = "http" and preset = "bfl"'),
        (with_line('preset = "sora"'), "preset must be one of: anthropic, assemblyai, bfl"),
        (
            with_line('rules = [{ when = "code = 402", then = "rejected" }]'),
            "rules.0.when: must be a JSONPath condition",
        ),
        (with_line('rules = [{ htpp = 400, then = "queued" }]'), "rules.0.htpp: no such setting. Did you mean http?"),
        (with_line('rules = [{ then = "failed" }]'), "needs http, status, says or when"),
        (with_line('rules = [{ http = 400, then = "hold" }]'), "rules.0.then: Input should be 'queued'"),
        (with_line('download = "POST /files/{id}"'), "download.call: must be GET and a path"),
        (with_line('result = "GET /results"'), "acme.result must hold {id}"),
        (ACME.replace("GET /tasks/{id}", "GET /tasks/{id}/{reply.kind}"), "acme.status holds {reply.kind}"),
        (ACME.replace('status = "GET /tasks/{id}"', 'webhook.scheme = "token"'), "needs public_url"),
        (with_line('oauth.token_url = "https://id.acme.example"'), "needs google_key_file, jwt or oauth.client_id"),
        (with_line('jwt = { issuer = "me", key = "no PEM", algorithm = "RS256" }'), "jwt.key is not a key for"),
        (with_line('google_key_file = "absent.json"'), "google_key_file: cannot read"),
        (with_line('google_key_file = "settings.toml"'), "is not the JSON key of a service account"),
        (with_line('webhook = { scheme = "hmac", header = "X-Sig" }'), "needs webhook_secret"),
        (with_line('find = { call = "GET /tasks", reference = "$.tag" }'), "create must send {reference}"),
        (with_line('openapi = "missing.json"'), "missing.json is not an OpenAPI 3 document"),
        (with_line(f'openapi = "{ROOT}/jobrelay/sim/file_cloud/openapi.json"'), "has no GET /tasks/{id}"),
        (ACME + ROUTE.replace('"acme"', '"acne"'), "routes.film names the provider acne"),
        (ACME + ROUTE + "wieght = 1", "targets.0.wieght: no such setting. Did you mean weight?"),
        (ACME + ROUTE + "weight = 0", "needs a target with a weight above 0"),
        (ACME + ROUTE + 'output = "images[0]"', "targets.0.output: must hold a JSONPath"),
        (ACME + ROUTE + 'input = { a = "$.[" }', "targets.0.input: must be a JSONPath"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_a_mistake_is_named_at_start(load, text, message):
    with pytest.raises(SettingsError, match=re.escape(message)):
        load(text)


@given(st.text().filter(lambda text: text.strip(".")))
def test_a_value_adds_no_path_and_no_parameter(text):
    _, url = method_and_path(Call(call="GET /items/{input.a}/x?q={input.a}&gone={input.b}"), {"input.a": text})
    assert re.fullmatch(r"/items/[^/?#&=]+/x\?q=[^/?#&=]+", url)


async def test_signature_schemes(load):
    body, now, private = b'{"id": "a"}', b"%d" % time.time(), Ed25519PrivateKey.generate()
    key_set = {"keys": [{"x": base64.urlsafe_b64encode(private.public_key().public_bytes_raw()).decode().strip("=")}]}

    async def serve_keys(_):
        return web.json_response(key_set)

    async with Endpoint(serve_keys) as keys:
        stamped = 'header = "Sig", timestamp_header = "Time"'
        schemes = {
            'scheme = "hmac", header = "Sig", prefix = "sha256="': b"sha256=%b"
            % hmac.digest(b"new", body, "sha256").hex().encode(),
            f'scheme = "hmac", {stamped}, id_header = "Id", prefix = "v3,", '
            'message = "{id}.{timestamp}.{body}"': (
                b"v3,00 v3,%b" % hmac.digest(b"old", b"m1.%b.%b" % (now, body), "sha256").hex().encode()
            ),
            f'scheme = "ed25519", {stamped}, encoding = "base64", keys_url = "{keys.url}", '
            'message = "{timestamp}.{body}"': base64.urlsafe_b64encode(private.sign(now + b"." + body)),
        }
        for scheme, signature in schemes.items():
            adapter = load(with_line(f'webhook_secret = ["old", "new"]\nwebhook = {{ {scheme} }}'))
            headers = {b"sig": signature, b"time": now, b"id": b"m1"}
            await adapter.verify(headers, body)
            for wrong_headers, wrong_body in ((headers, body + b" "), ({}, body), (headers | {b"sig": b"\xff"}, body)):
                with pytest.raises(Refusal):
                    await adapter.verify(wrong_headers, wrong_body, has_token=True)
            await adapter.close()


async def test_a_returned_status_url_elsewhere_gets_no_key_and_a_put_is_sent_once(load):
    async def answer(request):
        if request.path.endswith("/dropped"):
            request.transport.close()
        return web.json_response({"task_id": "t1", "state": "BUSY", "next": f"{stranger.url}/status"})

    async with Endpoint(answer) as provider, Endpoint(answer) as stranger:
        text = ACME.replace("https://api.acme.example", provider.url).replace("POST /models", "PUT /models")
        adapter = load(text.replace('"GET /tasks/{id}"', '{ call = "GET /tasks/{id}", url = "$.next" }'))
        seen = (await adapter.create(Order("film", "{}", "job-1"))).observation
        await adapter.read(ProviderJob("t1", "film", seen.handle))
        with pytest.raises(CallFailed, match="connection broke"):
            await adapter.create(Order("dropped", "{}", "job-2"))
        await adapter.close()
    assert [path for path, _, _ in provider.requests] == ["/v1/models/film", "/v1/tasks/t1", "/v1/models/dropped"]
    assert stranger.requests == []


async def test_a_write_whose_input_is_gone_is_not_confirmed_by_the_other_rules(load):
    async def unrenamed(request):
        return web.json_response({"id": "7", "name": "old"})

    async with Endpoint(unrenamed) as endpoint:
        adapter = load(f"""
            [providers.acme]
            kind = "http"
            base_url = "{endpoint.url}"
            api_key = "key"
            [providers.acme.actions.rename]
            create = "PATCH /items/{{input.id}}"
            reply.id = "$.id"
            confirm.call = "GET /items/{{id}}"
            confirm.items = "$"
            confirm.match = {{ "$.id" = "{{id}}", "$.name" = "{{input.name}}" }}
        """)

        async def state_with(job_input):
            job = ProviderJob("7@job_0-1", "rename", None, "job_0-1", partial(asyncio.sleep, 0, job_input))
            return (await adapter.read(job)).observation.state

        assert [await state_with(f'{{"name": "{name}"}}') for name in ("old", "new")] == ["completed", "running"]
        with pytest.raises(CallFailed, match="no longer known"):
            await state_with(None)
        await adapter.close()
