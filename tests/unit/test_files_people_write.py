"""Job lists and settings as editors, scripts and shells leave them: the same result, or an error with the cause."""

import json
import subprocess
import sys
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jobrelay.adapters.registry import open_adapters
from jobrelay.cli.job_list import check_file, read_file
from jobrelay.schemas.errors import JobrelayError, SettingsError
from jobrelay.settings import ProviderSettings, Settings
from jobrelay.settings.loading import load_settings
from tests.support.nodes import clean_environment
from tests.support.values import JSON_VALUES

DEFAULTS = {"provider": "replicate", "model": "acme/painter"}
ENVIRONMENT = {
    "JOBRELAY_SECRET_KEY": "a key for tests, and for nothing else",
    "JOBRELAY_DATABASE__URL": "postgresql://nowhere",
    "JOBRELAY_KAFKA__BOOTSTRAP_SERVERS": "127.0.0.1:1",
    "JOBRELAY_STORAGE__URL": "file:///nowhere",
    "REPLICATE_API_TOKEN": "r8_test",
}
NAMES = [
    *(f"providers__replicate__{name}" for name in ProviderSettings.model_fields),
    *(
        f"{section}__{name}"
        for section, field in Settings.model_fields.items()
        for name in getattr(field.annotation, "model_fields", ())
    ),
    *Settings.model_fields,
]
ODD_VALUES = ["nan", "inf", "-1", "1e999", "9" * 400, "true", '"', "[]", "http://[", "http://a:x", "http://xn--a", "é"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "file"

    def save(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


@pytest.fixture(scope="module")
def load(saved):
    return lambda text="", **variables: load_settings(saved(text), ENVIRONMENT | variables)


@given(
    st.lists(st.dictionaries(st.text() | st.just("\u2028\x85"), JSON_VALUES, max_size=2), min_size=1, max_size=3),
    st.sampled_from(["", "\ufeff", "\n"]),
    st.sampled_from(["\n", "\r\n", "\r", " \t\n\n"]),
    st.booleans(),
    st.sampled_from(["utf-8", "utf-16-le", "utf-16-be"]),
)
def test_a_job_list_reads_the_same_however_it_is_saved(saved, inputs, start, ending, plain, encoding):
    lines = [json.dumps({"key": key, "input": it}, ensure_ascii=plain) for key, it in enumerate(inputs)]
    path = saved(((start if encoding == "utf-8" else "\ufeff") + ending.join(lines) + ending * plain).encode(encoding))
    assert check_file(path, DEFAULTS) == len(inputs)
    read = [(line.key, json.loads(bytes(line.request.input))) for line in read_file(path, DEFAULTS)]
    assert read == [(str(key), it) for key, it in enumerate(inputs)]


@given(
    st.binary(max_size=20)
    | st.dictionaries(st.sampled_from(["key", "input", "source", "metadata", "deadline_seconds"]), JSON_VALUES).map(
        lambda fields: json.dumps({"key": "a", "input": {}} | fields)
    )
)
def test_a_job_list_that_passes_the_check_can_be_read_to_its_end(saved, content):
    path = saved(content)
    try:
        count = check_file(path, DEFAULTS)
    except JobrelayError as error:
        assert str(path) in str(error)
    else:
        assert len(list(read_file(path, DEFAULTS))) == count


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (json.dumps([{"key": "a", "input": {}}], indent=2), "starts as a JSON array"),
        ('{"key": "é", "input": {"scale": NaN}}', "at 'NaN}}'"),
        ('{"key": “a”, "input": {}}', "at '“a”"),
        ('{"key": 1.0, "input": {}}', "text or a whole number"),
        ('{"key": "a", "input": {"seed": ' + "9" * 5000 + "}}", "line 1: A whole number has thousands of digits"),
        ('{"key": "a", "input": {"image": {"$asset": "fox.png"}}}', "line 1: A file in `input` is"),
        ('{"key": "a", "input": {"prompt": "é"}}'.encode("cp1252"), "Save it as UTF-8"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_job_list_that_cannot_be_read_names_the_cause(saved, content, cause):
    with pytest.raises(JobrelayError) as error:
        check_file(saved(content), DEFAULTS)
    assert cause in str(error.value)


def test_output_survives_a_terminal_that_is_not_utf_8():
    program = "from jobrelay.cli.output import *; print_json(['\\u72d0']); print_table((), [['\\u72d0']])"
    environment = clean_environment() | {"PYTHONIOENCODING": "latin-1"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment) == '"狐"\n\\u72d0\n'.encode()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('log_level =\u00a0"info"', "line 1, column 12). There is a no-break space there."),
        ("\r\nlog_level = “info”", "line 2, column 13). There is a left double quotation mark there."),
        ("log_level =", "not valid TOML"),
        ('[providers.other]\nkind = "replicate"\napi_key = "é"', "api_key: must be the key alone"),
    ],
)
def test_a_settings_file_that_cannot_be_read_names_the_cause(load, text, cause):
    with pytest.raises(SettingsError) as error:
        load(text)
    assert cause in str(error.value)


def test_a_short_secret_is_measured_in_characters(load):
    with pytest.raises(SettingsError, match="secret_key: must have at least 16 characters"):
        load(JOBRELAY_SECRET_KEY="short")


def assert_usable_or_refused(load, name, value):
    with suppress(SettingsError):
        settings = load(**{f"JOBRELAY_{name.upper()}": value})
        assert set(open_adapters(settings)) == set(settings.providers)


def test_each_setting_takes_or_refuses_each_odd_value(load):
    for name in NAMES:
        for value in ODD_VALUES:
            assert_usable_or_refused(load, name, value)


@given(st.lists(st.sampled_from(NAMES) | st.text("a_1", max_size=3), min_size=1, max_size=3).map("__".join), st.text())
def test_any_variable_is_taken_ignored_or_refused(load, name, value):
    assert_usable_or_refused(load, name, value)


@given(
    st.floats(0.001, 1e9),
    st.integers(1, 2**62),
    st.lists(st.sampled_from(["cdn.test", "*.b.test", "::1", "127.0.0.1"]), min_size=1),
    st.sampled_from([",".join, ", ".join, " ".join, json.dumps, str]),
)
def test_variables_and_the_file_give_the_same_settings(load, rate, size, hosts, spell):
    in_file = load(
        f"[limits]\nfile_bytes_max = {size}\n"
        f"[providers.replicate]\ncreates_per_second = {rate}\nasset_hosts = {json.dumps(hosts)}"
    )
    assert in_file == load(
        JOBRELAY_LIMITS__FILE_BYTES_MAX=str(size),
        JOBRELAY_PROVIDERS__REPLICATE__CREATES_PER_SECOND=str(rate),
        JOBRELAY_PROVIDERS__REPLICATE__ASSET_HOSTS=spell(hosts),
    )


TARGET = 'provider = "replicate"\nmodel = "a/b"\n'
TWO_TARGETS = f'[[routes."a/b".targets]]\n{TARGET}[[routes."a/b".targets]]\nprovider = "replicate"\nmodel = "c/d"\n'


@pytest.mark.parametrize(
    ("text", "variables", "weights"),
    [
        (TWO_TARGETS + 'fallback = "true"', {}, [1, 0]),
        (TWO_TARGETS + 'fallback = "false"', {}, [1, 1]),
        (TWO_TARGETS, {"TARGETS__1__FALLBACK": "true"}, [1, 0]),
        (TWO_TARGETS, {"TARGETS__0__WEIGHT": "9"}, [9, 1]),
        ("", {"TARGETS__0__PROVIDER": "replicate", "TARGETS__0__MODEL": "a/b"}, [1]),
        (f"[routes.x.targets]\n{TARGET}", {}, [1]),
    ],
)
def test_a_route_reads_as_it_was_meant(load, text, variables, weights):
    (route,) = load(text, **{f"JOBRELAY_ROUTES__A_B__{name}": it for name, it in variables.items()}).routes.values()
    assert [target.weight for target in route.targets] == weights


def test_an_account_that_is_named_after_its_provider_needs_no_kind(load):
    accounts = load('[providers.fal]\napi_key = "k"\n[providers.bfl]\napi_key = "k"').providers
    assert (accounts["fal"].kind, accounts["bfl"].preset) == ("fal", "bfl")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"[routes.x.targets]\n{TARGET}" * 2, "double brackets"),
        (f"[[routes.a/b.targets]]\n{TARGET}", "Quote a name that has a /"),
        (f"[[routes.flux-1.1.targets]]\n{TARGET}", '[[routes."flux-1.1".targets]]'),
        (f"[[routes.x]]\n{TARGET}", "single brackets: [routes.x]"),
        (f"[routes.x]\n{TARGET}", "It belongs under [[routes.x.targets]]"),
        (TWO_TARGETS + "weight = true", "weight: must be a number"),
        ('[providers.bfl]\nopenapi = "C:\\Users\\spec.json"', "between single quotes"),
        ('[providers.bfl]\nopenapi = "C:\\temp\\new.json"', "between single quotes"),
        ('[providers.my-fal]\nkind = "fal"\napi_key = "${FAL_KEY}"', "Set JOBRELAY_PROVIDERS__MY_FAL__API_KEY instead"),
        ("```toml\n[kafka]\n```", "Markdown"),
        ("[kafka]\nkeep_inputs = False", "in small letters"),
        ('[limits]\nfile_bytes_max = "10 GiB"', "with no unit"),
    ],
)
def test_a_typing_habit_is_refused_with_its_remedy(load, text, cause):
    with pytest.raises(SettingsError) as error:
        load(text)
    assert cause in str(error.value)


def test_a_variable_for_a_target_that_is_not_there_is_refused(load):
    with pytest.raises(SettingsError, match="that list has 2, numbered from 0"):
        load(TWO_TARGETS, JOBRELAY_ROUTES__A_B__TARGETS__2__WEIGHT="1")


@pytest.mark.parametrize(
    ("defaults", "own", "expected"),
    [
        (DEFAULTS, {"route": "paint"}, ("paint", None, None)),
        (DEFAULTS, {"route": None}, (None, "replicate", "acme/painter")),
        ({"route": "paint"}, DEFAULTS, (None, "replicate", "acme/painter")),
    ],
)
def test_a_lines_own_destination_wins_over_the_options(saved, defaults, own, expected):
    (line,) = read_file(saved(json.dumps({"key": "a", "input": {}} | own)), defaults)
    assert (line.request.route, line.request.provider, line.request.model) == expected
