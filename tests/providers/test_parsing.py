"""Each adapter's pure half, on bodies in the providers' documented shapes."""

import json
import time
from contextlib import suppress

import msgspec
import pytest
from aiohttp import web
from hypothesis import given, settings
from hypothesis import strategies as st

from jobrelay.adapters import Refusal, Unreadable
from jobrelay.adapters.http_provider.replies import Asked, enveloped
from jobrelay.adapters.payloads import parse_error
from jobrelay.adapters.registry import open_adapters
from jobrelay.settings.loading import read_tables
from jobrelay.sim.server import listening
from tests.support.values import JSON_VALUES, settings_with

OPENAI_SECRET = "whsec_ZXhhbXBsZS1zZWNyZXQ="
SIGNED_AT = 1_800_000_000
URI = "data:text/plain;base64,aGk="
PRESETS = ("bfl", "runway")
LINK = "https://files.test/out.png"


def adapter_of(kind, **fields):
    account = {"kind": kind, "api_key": "key", "base_url": "http://127.0.0.1:1", **fields}
    return open_adapters(settings_with(providers={"it": account}, public_url="https://jobs.test"))["it"]


ADAPTERS = {kind: adapter_of(kind) for kind in ("replicate", "fal", "runpod", "openai", "cog")}
for preset in PRESETS:
    ADAPTERS[preset] = adapter_of(**read_tables(None, {"JOBRELAY_PROVIDERS__IT__PRESET": preset})["providers"]["it"])


def as_logged(kind, body):
    """A preset's adapter wraps each reply with the call that it answered."""
    return enveloped(Asked("model", "t1", "status"), msgspec.Raw(body)) if kind in PRESETS else body


def cog(status, **fields):
    return "cog", {"id": "p1", "status": status, "logs": "", "metrics": {}, **fields}


def fal(status, **fields):
    return "fal", {"request_id": "r1", "gateway_request_id": "r2", "status": status, **fields}


def runpod(status, **fields):
    return "runpod", {"id": "5b0f-u1", "status": status, **fields}


def batch(status, **fields):
    return "openai", {"id": "batch_1", "object": "batch", "status": status, **fields}


def response(status, *output, **fields):
    return "openai", {"id": "resp_1", "object": "response", "status": status, "output": output, **fields}


CITING = {"type": "message", "content": [{"annotations": [{"type": "url_citation", "url": LINK}]}]}
OLD_COG = {"input": {"text": "hi"}, "created_at": None, "started_at": "2027-01-01T05:25:27.428167+00:00"}
# A body, its state, how many files it has, and a part of its error.
CASES = [
    (cog("processing"), "running", 0, None),
    (cog("succeeded", output=LINK), "completed", 1, None),
    (cog("succeeded", output=[LINK] * 3), "completed", 3, None),
    (cog("succeeded", output=URI), "completed", 1, None),
    (cog("succeeded", output={"caption": "a fox", "extras": [URI], "main": URI}), "completed", 2, None),
    (cog("succeeded", output=["one", " two"]), "completed", 0, None),
    (cog("failed", error="Prediction failed: ValueError: no"), "failed", 0, "ValueError"),
    (cog("failed", error="Failed to upload output: upload returned status 403"), "failed", 0, "403"),
    (cog("canceled"), "canceled", 0, None),
    (cog("succeeded", output=LINK, **OLD_COG), "completed", 1, None),
    (cog("succeeded", output=None, error="Got error trying to upload", **OLD_COG), "failed", 0, "upload"),
    (fal("IN_QUEUE", queue_position=0), "queued", 0, None),
    (fal("COMPLETED"), None, 0, None),
    (fal("OK", payload={"images": [{"url": LINK}], "seed": 42}), "completed", 1, None),
    (fal("OK", payload=None, payload_error="Not JSON"), "completed", 0, None),
    (fal("ERROR", error="Invalid status code: 422", payload={"detail": [{"msg": "no prompt"}]}), "failed", 0, "prompt"),
    (fal("ERROR", error="Invalid status code: 499"), "canceled", 0, None),
    (fal("COMPLETED", error="Request timed out", result_status=504), "failed", 0, "timed out"),
    (fal("COMPLETED", error="Cancelled", error_type="client_cancelled", result_status=404), "canceled", 0, None),
    (runpod("IN_PROGRESS", output=LINK), "running", 0, None),
    (runpod("RUNNING"), "running", 0, None),
    (runpod("COMPLETED", output={"image_url": LINK, "cost": 0.02}), "completed", 1, None),
    (runpod("FAILED", error=json.dumps({"error_message": "No GPU", "hostname": "w1"})), "failed", 0, "No GPU"),
    (runpod("TIMED_OUT"), "failed", 0, None),
    (runpod("CANCELLED"), "canceled", 0, None),
    (("bfl", {"id": "t1", "status": "Ready", "result": {"sample": LINK, "prompt": LINK}}), "completed", 1, None),
    (("bfl", {"id": "t1", "status": "Content Moderated", "details": {"Reasons": ["Gore"]}}), "failed", 0, "Gore"),
    (("runway", {"id": "t1", "status": "THROTTLED"}), "queued", 0, None),
    (("runway", {"id": "t1", "status": "SUCCEEDED", "output": [LINK, LINK]}), "completed", 2, None),
    (batch("validating"), "queued", 0, None),
    (batch("cancelling"), "running", 0, None),
    (batch("completed", output_file_id="file-1", error_file_id=None), "completed", 1, None),
    (batch("expired", output_file_id="file-1", error_file_id="file-2"), "failed", 2, "expired"),
    (batch("failed", errors={"data": [{"line": 1, "message": "Bad row"}]}), "failed", 0, "Bad row"),
    (
        response("completed", {"type": "image_generation_call", "result": "iVBORw0KGgo" + "A" * 53}),
        "completed",
        1,
        None,
    ),
    (response("completed", CITING), "completed", 0, None),
    (response("incomplete", incomplete_details={"reason": "content_filter"}), "failed", 0, "content_filter"),
]


@pytest.mark.parametrize(("case", "state", "files", "error"), CASES)
def test_documented_bodies(case, state, files, error):
    adapter = ADAPTERS[case[0]]
    seen = adapter.parse(as_logged(case[0], json.dumps(case[1]).encode())).observation
    found = [file for file in adapter.files("model", json.loads(seen.output or "null")) if file.kind != "left"]
    assert (seen.state, len(found)) == (state, files)
    assert error in seen.error if error else seen.error is None


def test_an_error_in_plain_text_keeps_its_words_and_a_web_page_does_not():
    assert parse_error(b"width must be even\n")[0] == "width must be even"
    assert parse_error(b"<html>Bad Gateway</html>")[0] == parse_error(b"")[0] == "no detail given"


FIELDS = {
    "replicate": "model input output logs metrics urls error data_removed webhook created_at",
    "cog": "model input output logs metrics error",
    "fal": "payload error error_type logs metrics result_status status_url",
    "bfl": "result details progress",
    "runway": "output failure failureCode progress",
    "runpod": "input output error webhook",
    "openai": "object type data model created_at metadata output usage error errors incomplete_details "
    "output_file_id request_counts instructions",
}
ODD_TEXTS = ["1e999", "9" * 30, "9" * 5000, "[" * 3000 + "]" * 3000, '"\\ud83d"', '"\\u0000"', '{"detail":1e999}']
TELLING = ["event", "batch.completed", {"id": "batch_1"}, 200, 404, 422, 499, [CITING], '{"error_message":[1e999]}']
VALUE_TEXTS = (JSON_VALUES | st.sampled_from(TELLING)).map(json.dumps) | st.sampled_from(ODD_TEXTS)


@st.composite
def bodies(draw, kind):
    """A documented body with odd values in some fields, and now and then with damaged bytes."""
    known = [body for (of, body), *_ in CASES if of == kind.replace("replicate", "cog")]
    fields = {name: json.dumps(value) for name, value in draw(st.sampled_from(known)).items()}
    fields |= draw(st.dictionaries(st.sampled_from([*FIELDS[kind].split(), "id", "status"]), VALUE_TEXTS, max_size=3))
    body = as_logged(kind, ("{" + ",".join(f'"{name}":{text}' for name, text in fields.items()) + "}").encode())
    start = draw(st.integers(0, len(body)))
    return draw(st.sampled_from([body, body, body, body[:start] + draw(st.binary(max_size=2)) + body[start + 1 :]]))


@pytest.mark.parametrize("kind", ADAPTERS)
@settings(max_examples=150)
@given(data=st.data())
def test_any_body_is_unreadable_or_can_be_stored_redacted_and_read_again(kind, data):
    adapter, record = ADAPTERS[kind], None
    with suppress(Unreadable):
        record = adapter.parse(data.draw(bodies(kind)))
    if record:
        seen = record.observation
        assert "\0" not in f"{seen.status}{seen.model}{seen.error}{seen.output}{seen.logs}"
        assert msgspec.json.decode(msgspec.json.encode(seen), type=type(seen)) == seen
        # Only what was read from the logs goes with them.
        again = adapter.parse(adapter.redact(record.payload)).observation
        assert again.logs in (None, seen.logs) and again == msgspec.structs.replace(seen, log_chars=0, logs=again.logs)


async def assert_only_this_body_verifies(adapter, headers, body, monkeypatch):
    headers = {name.encode(): value.encode() for name, value in headers.items()}
    monkeypatch.setattr(time, "time", lambda: SIGNED_AT + 299)
    await adapter.verify(headers, body)
    with pytest.raises(Refusal, match="does not match"):
        await adapter.verify(headers, body + b" ")
    for seconds in (-301, 301):
        monkeypatch.setattr(time, "time", lambda seconds=seconds: SIGNED_AT + seconds)
        with pytest.raises(Refusal, match="signature_age_seconds_max"):
            await adapter.verify(headers, body)


async def test_the_vector_that_openais_sdk_accepts(monkeypatch):
    signature = "v1,VYXiMs+4zI2Q+MjhaBmvIiDwVhLvoPcK/f3lgZ99py4="
    headers = {"webhook-id": "wh_1", "webhook-timestamp": str(SIGNED_AT), "webhook-signature": signature}
    adapter = adapter_of("openai", webhook_secret=OPENAI_SECRET)
    await assert_only_this_body_verifies(adapter, headers, b'{"id":"evt_1"}', monkeypatch)


async def test_a_vector_computed_from_fals_documented_steps(monkeypatch):
    headers = {
        "x-fal-webhook-request-id": "r1",
        "x-fal-webhook-user-id": "u1",
        "x-fal-webhook-timestamp": str(SIGNED_AT),
        "x-fal-webhook-signature": "b0ca0b30e248a617db0083097216ce974974be19fc8ba69ff8e553dec1ee9b29"
        "ca07416d3996689b40fd179764611473d8b2dc8afccc13146a14e47ac6f68605",
    }

    async def keys(request):
        return web.json_response({"keys": [{"x": "O2onvM62pC1io6jQKm8Nc2UyFXcd4kOmOsBIoYtZ2ik"}]})

    async with listening([web.get("/keys", keys)], 0) as url:
        adapter = adapter_of("fal", keys_url=f"{url}/keys", user_id="u1")
        await assert_only_this_body_verifies(adapter, headers, b'{"request_id":"r1","status":"OK"}', monkeypatch)
        await adapter.close()
