"""One odd value, anywhere in what any provider sends, costs only itself."""

import json

import msgspec
import orjson
import pytest
from aiohttp import web

from jobrelay.adapters import ProviderJob
from jobrelay.adapters.payloads import parse_error
from jobrelay.schemas.text import parse_leniently
from tests.providers.test_parsing import ADAPTERS, LINK, adapter_of, as_logged
from tests.support.endpoint import Endpoint
from tests.support.odd_values import ODD_VALUES, START, with_odd

WRONG_TYPES = [b"7", b"true", b'"text"', b"[1]", b'{"a":1}', b"null"]
FILE = {"file": LINK}
# The end of a job that made a file, and the optional fields that its adapter looks at.
ENDS = {
    "replicate": (
        {"id": "p1", "status": "succeeded", "output": FILE},
        "model input logs metrics urls error data_removed webhook created_at",
    ),
    "cog": ({"id": "p1", "status": "succeeded", "output": FILE}, "input logs metrics error"),
    "fal": (
        {"request_id": "r1", "status": "OK", "payload": FILE},
        "error error_type logs metrics result_status status_url",
    ),
    "runpod": ({"id": "u1", "status": "COMPLETED", "output": FILE}, "input error webhook"),
    "openai": (
        {"id": "resp_1", "status": "completed", "output": [FILE]},
        "object type data model created_at metadata usage error errors incomplete_details request_counts",
    ),
    "bfl": ({"id": "t1", "status": "Ready", "result": {"sample": LINK}}, "details progress cost"),
    "runway": ({"id": "t1", "status": "SUCCEEDED", "output": [FILE]}, "failure failureCode progress cost"),
}


def read(kind, body):
    adapter = ADAPTERS[kind]
    record = adapter.parse(as_logged(kind, body))
    assert adapter.parse(record.payload).observation == record.observation
    assert adapter.parse(adapter.redact(record.payload)).observation == record.observation
    msgspec.json.decode(record.payload.decode(), type=msgspec.Raw)
    msgspec.json.encode(adapter.parse_live(record.payload))
    orjson.loads(record.observation.metrics or "null")
    return record.observation


@pytest.mark.parametrize("kind", ENDS)
def test_an_odd_field_leaves_the_end_and_the_output(kind):
    body, optional = ENDS[kind]
    sound = read(kind, json.dumps(body).encode())
    for name in [*optional.split(), "unheard_of"]:
        for odd in [*(odd for odd, _ in ODD_VALUES.values()), *WRONG_TYPES]:
            for shape in ("ODD", {"a": ["ODD"]}):
                seen = read(kind, with_odd(body | {name: shape}, odd))
                assert (seen.state, seen.output) == ("completed", sound.output), (name, odd[:20])
    assert ADAPTERS[kind].parse(b"\xef\xbb\xbf" + as_logged(kind, json.dumps(body).encode())).observation == sound


@pytest.mark.parametrize("name", ODD_VALUES)
@pytest.mark.parametrize("kind", ["replicate", "cog", "fal", "runpod", "openai"])
def test_an_odd_value_in_the_output_leaves_the_rest_exact(kind, name):
    odd, kept = ODD_VALUES[name]
    field = "payload" if kind == "fal" else "output"
    body = with_odd(ENDS[kind][0] | {field: [LINK, "ODD", "EXACT"]}, odd).replace(b'"EXACT"', b"0.10000000000000000001")
    output = msgspec.json.encode(parse_leniently(read(kind, body).output, 3))
    assert orjson.loads(output)[:2] == [LINK, kept] and output.endswith(b",0.10000000000000000001]")


@pytest.mark.parametrize("name", ODD_VALUES)
def test_the_other_metrics_and_an_errors_words_are_kept(name):
    odd = ODD_VALUES[name][0]
    body = with_odd(ENDS["replicate"][0] | {"metrics": {"predict_time": 2.5, "loss": "ODD"}}, odd)
    assert orjson.loads(read("replicate", body).metrics)["predict_time"] == 2.5
    assert parse_error(with_odd({"detail": "No credit", "retry_after": "ODD"}, odd)) == ("No credit", None)


PAGES = {
    "replicate": ("results", "next", "id"),
    "fal": ("items", "next_cursor", "request_id"),
    "openai": ("data", "has_more", "id"),
}


@pytest.mark.parametrize("kind", PAGES)
async def test_one_odd_item_leaves_the_page(kind):
    items, more, id_field = PAGES[kind]
    listed = [
        {id_field: "first", "status": "failed", "created_at": "ODD", "sent_at": "ODD"},
        *(None, "ODD", [], {}, {id_field: "a b", "status": "failed"}, {id_field: [], "status": "failed"}),
        {id_field: "no-status", "status": None},
        {id_field: "last", "status": "failed"},
    ]

    async def answer(request):
        return web.Response(body=body)

    async with Endpoint(answer) as provider:
        adapter = adapter_of(kind, base_url=provider.url, **({"history_url": provider.url} if kind == "fal" else {}))
        for odd in [*(odd for odd, _ in ODD_VALUES.values()), *WRONG_TYPES]:
            body = with_odd({items: listed, more: "ODD"}, odd)
            page = await adapter.find("/list", START, START, None)
            assert [it.observation.provider_job_id for it in page.records] == ["first", "no-status", "last"]
        await adapter.close()


async def test_a_result_of_fals_is_mended_if_it_is_json_and_kept_whole_if_it_is_a_file():
    async def answer(request):
        is_status = request.path.endswith("/status")
        return web.Response(body=b'{"request_id":"r1","status":"COMPLETED"}' if is_status else result)

    async with Endpoint(answer) as provider:
        adapter, outputs = adapter_of("fal", base_url=provider.url), []
        for result in (b'{"seed":NaN,"text":"\xc3"}', b"NaN", b"[\xff\x00"):  # noqa: B007
            outputs.append(json.loads((await adapter.read(ProviderJob("r1", "a/b"))).observation.output))
        await adapter.close()
    file = "data:application/octet-stream;base64,"
    assert outputs == [{"seed": None, "text": "\ufffd"}, f"{file}TmFO", f"{file}W/8A"]
