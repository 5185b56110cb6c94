"""An odd value in a provider's JSON costs only itself."""

import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobrelay.schemas.text import parse_exactly, parse_leniently, parse_mending

TEXT = st.text('[]{}"\\ud8 é') | st.sampled_from(["NaN", "1e999"])
DOCUMENTS = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
)


def cut_at(value, levels):
    if not isinstance(value, dict | list):
        return value
    if levels == 0:
        return None
    if isinstance(value, dict):
        return {key: cut_at(item, levels - 1) for key, item in value.items()}
    return [cut_at(item, levels - 1) for item in value]


@given(DOCUMENTS, st.integers(1, 4), st.sampled_from([None, 1]))
def test_only_what_nests_too_deep_is_lost(document, depth_max, indent):
    text = json.dumps(document, indent=indent)
    assert json.loads(msgspec.json.encode(parse_leniently(text, depth_max))) == cut_at(document, depth_max)


@given(DOCUMENTS)
def test_mending_changes_nothing_in_sound_json(document):
    text = json.dumps(document)
    assert parse_mending(text.encode(), 200) == parse_leniently(text, 200) == parse_exactly(text)


@pytest.mark.parametrize("number", ["9" * 5000, "-" + "9" * 4300, "1e999", "-1.5E+400"], ids=lambda it: it[:9])
def test_a_number_too_big_to_read_is_kept_as_a_string(number):
    exact = f"0.10000000000000000001,1E2,{'9' * 4300}"
    assert msgspec.json.encode(parse_leniently(f"[{number},{exact}]", 9)).decode() == f'["{number}",{exact}]'


def test_a_million_levels_are_cut():
    assert parse_leniently(f'[1,{"[" * 10**6}{"]" * 10**6},"a"]', 2) == [1, [None], "a"]


@pytest.mark.parametrize("broken", [b"", b'{"a": NaN', b"[" * 5000, b"]" * 5000 + b"[" * 5000, b'["a]', b"<html>"])
def test_a_broken_structure_is_not_guessed_at(broken):
    with pytest.raises(ValueError, match=r"Expecting|pair up|Unterminated"):
        parse_mending(broken, 128)
