import time

import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobrelay.adapters import standard_webhooks
from jobrelay.adapters.outputs import find_files
from jobrelay.adapters.payloads import parse_error
from jobrelay.adapters.replicate import ReplicateAdapter, parse_live_prediction, parse_prediction
from jobrelay.adapters.types import NotJson, Unreadable
from jobrelay.schemas import signing
from jobrelay.schemas.errors import Refusal, SettingsError
from tests.support.values import JSON_VALUES, settings_with

# The test vector that Svix publishes, which Replicate's own SDKs use.
SECRET = "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw"
BODY = b'{"test": 2432232314}'
SIGNATURE = b"v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE="
HEADERS = {
    b"webhook-id": b"msg_p5jXN8AQM9LWM0D4loKWxJek",
    b"webhook-timestamp": b"1614265330",
    b"webhook-signature": SIGNATURE,
}
OTHER_SECRET = "whsec_b3RoZXIgc2VjcmV0IGZvciB0ZXN0cw=="


def adapter(secret=SECRET):
    return ReplicateAdapter("replicate", settings_with(provider={"webhook_secret": secret}))


def observed(**fields):
    return parse_prediction(orjson.dumps({"id": "abc", "status": "succeeded", **fields})).observation


@pytest.fixture
def at_signing_time(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1614265330)


@pytest.mark.parametrize("secret", [SECRET, [OTHER_SECRET, SECRET], f"{SECRET},{OTHER_SECRET}"])
@pytest.mark.parametrize("signature", [SIGNATURE, b"v2,abc v1,bm9wZQ== " + SIGNATURE])
async def test_the_vector_verifies_among_several_secrets_and_signatures(at_signing_time, secret, signature):
    assert await adapter(secret).verify(HEADERS | {b"webhook-signature": signature}, BODY) is None


@pytest.mark.parametrize(
    ("headers", "body", "code"),
    [
        ({}, BODY + b"\n", "signature_mismatch"),
        ({b"webhook-id": b"msg_other"}, BODY, "signature_mismatch"),
        ({b"webhook-signature": b"v2" + SIGNATURE[2:]}, BODY, "signature_mismatch"),
        ({b"webhook-signature": b""}, BODY, "signature_missing"),
        ({b"webhook-timestamp": b"1614265029"}, BODY, "timestamp_out_of_range"),
        ({b"webhook-timestamp": b"1614265631"}, BODY, "timestamp_out_of_range"),
        ({b"webhook-timestamp": b"9" * 5000}, BODY, "timestamp_invalid"),
    ],
)
async def test_any_change_is_refused(at_signing_time, headers, body, code):
    with pytest.raises(Refusal) as refusal:
        await adapter().verify(HEADERS | headers, body)
    assert (refusal.value.status, refusal.value.code) == (401, code)


@pytest.mark.parametrize("secret", ["MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw", "whsec_", "whsec_not*base64"])
def test_a_malformed_secret_is_named(secret):
    with pytest.raises(SettingsError, match=r"providers\.replicate\.webhook_secret"):
        adapter(secret)


@given(st.dictionaries(st.sampled_from(list(HEADERS)), st.binary(max_size=30)), st.binary())
def test_no_headers_pass_by_chance_or_crash(headers, body):
    try:
        standard_webhooks.check_headers(headers, 0, 1e15)
    except Refusal:
        return
    assert not signing.is_signed([b"key"], headers, body)


@pytest.mark.parametrize(
    ("status", "state"),
    [
        ("starting", "queued"),
        ("processing", "running"),
        ("succeeded", "completed"),
        ("failed", "failed"),
        ("canceled", "canceled"),
        ("aborted", "failed"),
        ("paused", None),
    ],
)
def test_statuses(status, state):
    assert (observed(status=status).state, observed(status=status).status) == (state, status)


def test_output_counts_only_at_an_end_and_its_absence_is_explained():
    assert observed(status="processing", output=["half"]).output is None
    assert (observed().partial, observed(output=[]).partial) == (True, False)
    removed = observed(output=None, data_removed=True)
    assert (removed.output_removed, removed.partial) == (True, False)


def test_odd_values_do_not_cost_a_result():
    seen = observed(output="ok", error={"code": "E1001"}, model=7, created_at="soon", webhook=[], extra={})
    assert (seen.output, seen.error, seen.model) == ('"ok"', '{"code":"E1001"}', None)
    cut = parse_prediction(rb'{"id":"a","status":"succeeded","logs":"\ud83d","output":"\ud83d\ude00 \\ud83d \ude00"}')
    assert orjson.loads(cut.observation.output) == "😀 \\ud83d \ufffd"


@pytest.mark.parametrize("prediction_id", ["", "a" * 257, "a\x00b", "a b", "..", "a\n"])
def test_an_id_that_could_not_be_stored_or_asked_for_is_unreadable(prediction_id):
    with pytest.raises(Unreadable, match="id"):
        observed(id=prediction_id)


@pytest.mark.parametrize("body", [b"", b"{", b'{"id":"a","status":"failed","logs":"\xff'])
def test_broken_json(body):
    with pytest.raises(NotJson):
        parse_prediction(body)


@given(st.dictionaries(st.sampled_from(["output", "error", "model", "input", "webhook", "created_at"]), JSON_VALUES))
def test_any_prediction_parses_into_storable_text(fields):
    seen = observed(**fields)
    assert "\x00" not in f"{seen.error}{seen.model}{seen.output}"
    assert orjson.loads(seen.output or "null") == fields.get("output")


@pytest.mark.parametrize(
    ("body", "wait"),
    [
        (b'{"detail":"Request was throttled. Your rate limit resets in ~30s."}', 30),
        (b'{"detail":"resets in ~9s.","retry_after":8}', 8),
        (b"<html>busy</html>", None),
        (b"[]", None),
    ],
)
def test_the_wait_in_an_error_body(body, wait):
    assert parse_error(body)[1] == wait


@pytest.mark.parametrize("model", ["flux", "a/b/c", "../../account", "a/..", "a/b?x=1", "a/b:short", "a/b\n"])
def test_a_model_never_shapes_another_route(model):
    with pytest.raises(Refusal, match="owner/name"):
        adapter().check_model(model)


def test_files_are_whole_strings_at_any_depth_in_order():
    png = "iVBORw0KGgo" + "A" * 89
    output = {
        "a": [
            {"image": "https://x.test/1.png", "caption": "see https://x.test/no"},
            ["data:image/png;base64,iVBORw0KGgo="],
        ],
        "text": ["https://", "data: 5 rows, 2 columns", "https://x.test/a b", "A" * 100, 7, None],
        "z": png,
    }
    found = [(file.path, file.kind) for file in find_files(output)]
    assert found == [(("a", 0, "image"), "url"), (("a", 1, 0), "data_uri"), (("z",), "base64")]


@pytest.mark.parametrize(
    ("logs", "progress"),
    [
        ("Using seed: 7\n  0%|          | 0/5 [00:00<?, ?it/s]\n 40%|████▍     | 2/5 [00:01<00:01, 22.46it/s]", 0.4),
        ("Sampling:  50%|█████     | 1/2\rSampling: 100%|██████████| 2/2\nSaving\n", 1),
        ("  0%|          | 0/5", 0),
        ("Prompt: 100% cotton | 1/2 price", None),
        ("250%|█| 5/2", None),
        (None, None),
        (["40%|█| 2/5"], None),
    ],
)
def test_progress_is_the_last_bar_in_the_logs(logs, progress):
    payload = orjson.dumps({"id": "abc", "status": "processing", "logs": logs})
    assert parse_live_prediction(payload).progress == progress
