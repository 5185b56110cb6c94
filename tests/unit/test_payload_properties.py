"""Bodies from providers and callers: any bytes get an answer or our own error, and values survive."""

import base64
import json
import tracemalloc
from contextlib import suppress
from urllib.parse import quote

import msgspec
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from jobrelay.adapters.inline import decode_inline
from jobrelay.adapters.outputs import find_files, replace_at
from jobrelay.adapters.payloads import parse_error, without_fields
from jobrelay.adapters.replicate import parse_page, parse_prediction
from jobrelay.adapters.types import Unreadable
from jobrelay.finalizer import media
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.identity import request_hash
from jobrelay.schemas.inputs import referenced_assets, with_links
from jobrelay.schemas.marker import Marker, Position, mismatch
from jobrelay.schemas.requests import JobRequest, complete_request
from jobrelay.schemas.text import clean_message, json_text, nests_deeper_than, parse_exactly
from tests.support.values import JSON_VALUES

ASSET_ID = "ast_" + "0" * 26
PNG_START = b"\x89PNG\r\n\x1a\n" + bytes(40)
ESCAPES = st.lists(st.sampled_from(["\\ud83d", "\\uDE00", "\\uDBFF", "\\\\", "ud83d", "\\u0000", '\\"', "é"])).map(
    "".join
)
# JSON that is valid, and that few parsers hold.
AWKWARD = st.sampled_from(["1e999", "-0", "9" * 30, "9" * 5000, "[" * 3000 + "]" * 3000, '{"$asset":7}', '"\\u0000"'])
JSON_TEXTS = JSON_VALUES.map(json.dumps) | AWKWARD | ESCAPES.map('"{}"'.format)
TIMES = st.sampled_from(["0001-01-01T00:00+23:59", "9999-12-31T23:59:59Z", "2030-01-01", "2030-13-01"]).map(json.dumps)


def as_object(fields):
    return "{" + ",".join(f'"{name}":{text}' for name, text in fields.items()) + "}"


@st.composite
def damaged(draw, documents):
    document = draw(documents).encode()
    start = draw(st.integers(0, len(document)))
    splice = document[:start] + draw(st.binary(max_size=2)) + document[start + draw(st.integers(0, 2)) :]
    return draw(st.sampled_from([document, splice]))


PREDICTIONS = st.fixed_dictionaries(
    {"id": st.just('"abc"'), "status": st.sampled_from(['"succeeded"', '"aborted"', '"\\u0000"'])},
    optional=dict.fromkeys(["output", "error", "model", "input", "webhook", "data_removed", "logs"], JSON_TEXTS)
    | {"created_at": TIMES},
).map(as_object)


@given(damaged(PREDICTIONS))
def test_a_prediction_is_unreadable_or_can_be_stored_redacted_and_read_again(payload):
    with suppress(Unreadable):
        record = parse_prediction(payload)
        seen = record.observation
        assert b"\0" not in f"{seen.status}{seen.model}{seen.error}{seen.output}".encode()
        assert msgspec.json.decode(msgspec.json.encode(seen), type=type(seen)) == seen
        assert parse_prediction(without_fields(record.payload, "input")).observation == seen


@given(ESCAPES)
def test_only_halves_of_surrogate_pairs_are_mended(text):
    output = parse_prediction(f'{{"id":"a","status":"succeeded","output":"{text}"}}'.encode()).observation.output
    assert json.loads(output) == json.loads(f'"{text}"').encode("utf-16", "surrogatepass").decode("utf-16", "replace")


@given(damaged(st.builds('{{"results":[{}],"next":"https://other.test/v1?cursor=a"}}'.format, PREDICTIONS)))
@example(b'{"results":[],"next":"http://[broken"}')
def test_a_page_is_unreadable_or_names_no_host(payload):
    with suppress(Unreadable):
        assert "other.test" not in (parse_page(payload).next_cursor or "")


@given(damaged(st.dictionaries(st.sampled_from(["detail", "title", "retry_after"]), JSON_TEXTS).map(as_object)))
def test_any_error_body_gives_a_message_that_can_be_stored(payload):
    detail, wait = parse_error(payload)
    assert b"\0" not in detail.encode() and len(detail) <= 2000 and (wait is None or wait == wait)


@given(st.binary(max_size=200), st.sampled_from([base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes]))
def test_a_data_uri_gives_its_bytes_back_in_each_spelling(content, encode):
    content = PNG_START + content
    encoded = encode(content).decode()
    for uri in (
        f"data:image/png;base64,{encoded}",
        f"DATA:Image/PNG;charset=utf-8;BASE64,{encoded.rstrip().rstrip('=')}",
        f"data:image/png;base64,{quote(encoded)}",
        f"data:image/png,{quote(content)}",
    ):
        ((decoded, label),) = [decode_inline(file.text) for file in find_files(uri)]
        assert (decoded, media.label(label)) == (content, "image/png")


@given(st.binary(max_size=200), st.sampled_from([base64.b64encode, base64.encodebytes]))
def test_bare_base64_is_a_file_only_with_a_known_signature(rest, encode):
    assert [decode_inline(file.text) for file in find_files(encode(PNG_START + rest).decode())] == [
        (PNG_START + rest, None)
    ]
    assert find_files(encode(b"plain text" * 5 + rest).decode()) == []


@given(
    st.sampled_from(["data:", "data:a/b,", "data:;base64,", "data:é/é;base64,", base64.b64encode(PNG_START).decode()]),
    st.text("A=%,;\n é\0") | st.text(),
)
def test_any_inline_file_is_decoded_or_stays_text(start, rest):
    for file in find_files(start + rest):
        content, declared = decode_inline(file.text)
        if content:
            declared = media.label(declared)
            assert media.label(media.sniff(content, declared) + ";a=b") in (media.sniff(content, declared), None)


@given(
    st.sampled_from([b"", b"RIFF", b"\0\0\0\x18ftyp", b"PK\3\4", b"\x1aE\xdf\xa3", PNG_START]), st.binary(), st.text()
)
def test_any_bytes_and_label_give_a_type_that_fits_a_header(start, rest, label):
    found = media.sniff(start + rest, media.label(label))
    assert found.isascii() and found.isprintable() and found.count("/") == 1


@given(JSON_VALUES, st.lists(st.none() | st.text(max_size=2), max_size=4))
def test_replacing_a_file_changes_nothing_else(neighbour, keys):
    def around(value):
        for key in keys:
            value = [neighbour, value] if key is None else {f"{key}.": neighbour, key: value}
        return value

    output = around("https://files.test/a.png")
    (file,) = find_files(output)
    assert replace_at(output, file.path, "ours") == around("ours")


@given(JSON_TEXTS)
@example("9" * 5000)
def test_an_input_is_refused_or_reaches_the_provider_unchanged(text):
    body = f'{{"provider":"p","model":"m","input":{{"a":{text},"b":{{"\\u0024asset":"{ASSET_ID}"}}}}}}'
    try:
        request = msgspec.json.decode(body, type=JobRequest)
    except (msgspec.DecodeError, RecursionError):
        return
    with suppress(Refusal):
        request_hash(request)
        job_input, _ = complete_request(request)
        assert referenced_assets(job_input) == [ASSET_ID]
        assert json.loads(with_links(job_input, {ASSET_ID: "link"})) == {"a": json.loads(text), "b": "link"}


@given(JSON_VALUES, st.sampled_from([None, 2]))
def test_json_keeps_its_value_on_one_line(value, indent):
    text = json_text(msgspec.Raw(json.dumps(value, indent=indent)))
    assert "\n" not in text and json.loads(msgspec.json.encode(parse_exactly(text))) == value


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=50))
def test_a_harmless_message_is_not_changed(text):
    assert clean_message(text) == text


@given(st.text('[]{}"\\a', max_size=6), st.integers(1, 130))
def test_depth_is_exact_in_a_document_of_many_blocks(text, depth):
    document = ("[" * depth + ",".join([json.dumps(text + "[")] * 30_000) + "]" * depth).encode()
    closing_late = b"[" + document[depth:-depth] + b"," + b"[" * (depth - 1) + b"]" * depth
    for it in (document, closing_late):
        assert nests_deeper_than(it, depth - 1) and not nests_deeper_than(it, depth)


@pytest.mark.parametrize("piece", [b'"",', b'"[",', b'"\\\\ud",', b'"\\ud83d\\ude00",'])
def test_a_body_of_many_small_strings_is_checked_in_a_few_times_its_size(piece):
    body = b'{"id":"a","status":"failed","logs":[' + b"[]," * 200 + piece * 300_000 + b"0]}"
    tracemalloc.start()
    try:
        assert not nests_deeper_than(body, 128) and parse_prediction(body).observation.state == "failed"
        assert tracemalloc.get_traced_memory()[1] < 4 * len(body) + 2_000_000
    finally:
        tracemalloc.stop()


@given(st.integers(0, 5), st.integers(0, 1), st.integers(0, 7), st.sampled_from("LM"), st.sampled_from(["", "forged"]))
def test_a_marker_reads_back_and_fits_only_as_a_batch_that_the_ledger_knows(retired, unretired, batch, ledger, flaw):
    ours = [Marker("L", number, f"hash {number}") for number in (retired + unretired, retired)]
    marker = Marker(ledger, batch, f"hash {batch}{flaw}")
    assert msgspec.json.decode(msgspec.json.encode(marker), type=Marker) == marker
    assert (mismatch(marker, Position(*ours), Position(*ours)) is None) == (marker in ours)
