import json
import logging

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from jobrelay.net.tokens import WebhookTokens, scrub
from jobrelay.schemas.identity import request_hash, request_key
from jobrelay.schemas.marker import Marker, Position, mismatch
from jobrelay.schemas.names import new_id
from jobrelay.schemas.requests import JobRequest, SourceVersion
from jobrelay.schemas.text import clean_message, nests_deeper_than
from jobrelay.telemetry.logs import start_logging
from tests.support.values import JSON_VALUES, settings_with


def depth(value):
    if isinstance(value, dict | list):
        return 1 + max(map(depth, value.values() if isinstance(value, dict) else value), default=0)
    return 0


def hash_of(text):
    return request_hash(msgspec.json.decode(text, type=JobRequest))


@given(JSON_VALUES, st.text('[]{}"\\'), st.integers(1, 5))
def test_depth_ignores_brackets_in_strings(value, brackets, limit):
    document = [brackets, value]
    assert nests_deeper_than(json.dumps(document).encode(), limit) == (depth(document) > limit)


@given(st.text(st.characters(), max_size=3000))
def test_a_cleaned_message_can_be_stored(text):
    assert b"\0" not in clean_message(text).encode() and len(clean_message(text)) <= 2000


@given(st.dictionaries(st.text(), JSON_VALUES))
def test_a_request_is_the_same_however_it_is_spelled(job_input):
    request = {"provider": "p", "model": "m", "input": job_input}
    assert hash_of(json.dumps(request)) == hash_of(json.dumps(request, indent=2, sort_keys=True, ensure_ascii=False))


def test_requests_that_differ_in_a_last_digit_differ():
    seeds = ["12345678901234567890123", "12345678901234567890124", "0.10000000000000000001", "0.10000000000000000002"]
    assert len({hash_of(f'{{"provider":"p","input":{{"seed":{seed}}}}}') for seed in seeds}) == 4


PARTS = st.tuples(st.text(":%3A1", min_size=1, max_size=4), st.text(":%3A1", min_size=1, max_size=4), st.integers(0, 2))


@given(st.lists(PARTS, unique=True, min_size=2, max_size=40))
def test_different_sources_never_share_a_key(sources):
    requests = [
        JobRequest(provider="p", source=SourceVersion(name, version), action=action)
        for name, action, version in sources
    ]
    assert len({request_key(request, "ignored") for request in requests}) == len(sources)


def test_a_token_serves_one_account_job_and_attempt():
    tokens, job_id = WebhookTokens("one"), new_id("job")
    token = tokens.make("a", job_id, 1)
    assert tokens.read("a", token) == (job_id, 1)
    for wrong in (token.replace(".1.", ".2."), token[:-1], token + "0", "é" * 65, scrub(token.encode()).decode()):
        assert tokens.read("a", wrong) is None
    assert tokens.read("b", token) is None and WebhookTokens("two").read("a", token) is None


def test_logs_hold_no_secret(capsys):
    settings = settings_with(provider={"api_key": "r8_very_secret"})
    token = WebhookTokens("one").make("a", new_id("job"), 1)
    handlers = logging.root.handlers[:]
    start_logging(settings)
    logging.getLogger("jobrelay.x").error("r8_very_secret postgresql://u:hunter2@db %s", token)
    logging.root.handlers[:] = handlers
    line = capsys.readouterr().err
    assert "postgresql://u:***@db" in line and "r8_very_secret" not in line and token not in line


def test_which_markers_fit_a_ledger():
    four, five = Marker("L", 4, "d"), Marker("L", 5, "e")
    sealed, fresh = Position(five, four), Position(Marker("L", 0, ""), Marker("L", 0, ""))
    assert [mismatch(marker, sealed, sealed) for marker in (four, five)] == [None, None]
    assert mismatch(None, fresh, fresh) is None
    for wrong in (None, Marker("L", 3, "c"), Marker("L", 6, "f"), Marker("L", 5, "x"), Marker("M", 5, "e")):
        assert mismatch(wrong, sealed, sealed)
