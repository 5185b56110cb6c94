"""What a running process takes from settings that change under it, and what it refuses."""

import pytest

from jobrelay.schemas.errors import SettingsError
from jobrelay.server.reloading import LOOKS_AT_A_SHORTER_FILE, SettingsWatch
from jobrelay.settings.loading import load_settings
from jobrelay.telemetry.redaction import Redactor
from tests.facade.test_migration import settings_by_step

OLD, NEW = "the old key, with spaces", "the new key, with spaces"
SERVERS = {
    "JOBRELAY_DATABASE__URL": "postgresql://nowhere",
    "JOBRELAY_KAFKA__BOOTSTRAP_SERVERS": "127.0.0.1:1",
    "JOBRELAY_STORAGE__URL": "file:///nowhere",
}
FILE = f"""\
secret_key = "{OLD}"

[providers.spare]
kind = "replicate"
api_key = "r8_spare"

[routes.paint]
targets = [{{ provider = "replicate", model = "acme/a", weight = 9 }}]

[providers.replicate]
api_key_file = "token"
creates_per_second = 100
tenants = ["acme"]
jobs_in_flight_max = 250
"""


@pytest.fixture(autouse=True)
def pytests_own_log(monkeypatch):
    monkeypatch.setattr("jobrelay.server.reloading.start_logging", lambda settings: None)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "token").write_text("r8_first\n")
    (tmp_path / "jobrelay.toml").write_text(FILE)
    return tmp_path / "jobrelay.toml"


@pytest.fixture
def watch(path):
    return SettingsWatch(path, SERVERS)


def settled(watch):
    """The one verdict that a few looks give."""
    (reload,) = filter(None, [watch.look() for _ in range(5)])
    return reload


def token_of(reload):
    return reload.settings.providers["replicate"].api_key.get_secret_value()


def test_a_change_is_taken_once_it_stands_still(path, watch):
    assert watch.look() is None
    for token in ("r8_s", "r8_sec", "r8_second"):
        (path.parent / "token").write_text(token)
        assert watch.look() is None
    assert token_of(watch.look()) == "r8_second" and watch.look() is None


def test_a_folder_that_kubernetes_swaps_is_followed_and_is_never_taken_for_half_written(tmp_path):
    def mount(version, text, token):
        (tmp_path / version).mkdir()
        (tmp_path / version / "jobrelay.toml").write_text(text)
        (tmp_path / version / "token").write_text(token)
        (tmp_path / "..data_tmp").symlink_to(version)
        (tmp_path / "..data_tmp").replace(tmp_path / "..data")

    mount("..1", FILE, "r8_first")
    for name in ("jobrelay.toml", "token"):
        (tmp_path / name).symlink_to(f"..data/{name}")
    watch = SettingsWatch(tmp_path / "jobrelay.toml", SERVERS)
    mount("..2", FILE.replace("jobs_in_flight_max = 250\n", ""), "r8_second")
    reload = settled(watch)
    assert (token_of(reload), reload.settings.providers["replicate"].jobs_in_flight_max) == ("r8_second", None)


def test_a_writer_that_pauses_at_any_byte_changes_nothing(path, watch):
    before, edited = watch.current.settings, FILE.replace("weight = 9", "weight = 5").replace("250", "300")
    for length in range(len(edited) - 1):
        path.write_text(edited[:length])
        for _ in range(5):
            watch.look()
        assert watch.current.settings == before, edited[:length]
    path.write_text(edited)
    assert settled(watch).settings.routes["paint"].targets[0].weight == 5 and not watch.current.is_refused


@pytest.mark.parametrize("removed", ["jobs_in_flight_max = 250\n", "\njobs_in_flight_max = 250\n"])
def test_a_file_whose_last_lines_were_removed_is_taken_after_a_longer_wait(path, watch, removed):
    path.write_text(FILE.removesuffix(removed))
    *waiting, reload = [watch.look() for _ in range(LOOKS_AT_A_SHORTER_FILE + 1)]
    assert not any(waiting) and reload.settings.providers["replicate"].jobs_in_flight_max is None


def test_a_file_that_ends_within_a_line_is_refused_until_sighup(path, watch, caplog):
    path.write_text(FILE.removesuffix("0\n"))
    assert settled(watch).is_refused and "send SIGHUP" in caplog.text
    assert not any(watch.look() for _ in range(2 * LOOKS_AT_A_SHORTER_FILE))
    watch.ask()
    assert watch.look().settings.providers["replicate"].jobs_in_flight_max == 25


def test_each_step_of_the_move_from_replicate_is_taken_from_a_file_that_is_edited_in_place(path):
    variables, (first, *later) = SERVERS | {"JOBRELAY_SECRET_KEY": OLD}, settings_by_step().values()
    path.write_text(first)
    watch = SettingsWatch(path, variables)
    for text in later:
        path.write_text(text)
        for _ in range(LOOKS_AT_A_SHORTER_FILE + 1):
            watch.look()
        assert watch.current == (load_settings(path, variables), False, ())


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("= 100", "= -1", "creates_per_second"),
        ("= 100", "= ", "not valid TOML"),
        ('provider = "replicate"', 'provider = "gone"', "which is not set up"),
        ("[routes", '[facade]\nprovider = "gone"\n[routes', "facade.provider"),
        ("[routes", '[tenants.acme]\ncallback_url = "http://hooks.test"\n[routes', "must start with https://"),
        ('"token"', '"absent"', "Cannot read the providers.replicate.api_key_file"),
        ('api_key_file = "token"', 'api_key_file = "token"\napi_key = "r8_x"', "not both"),
        (OLD, NEW, "unless the old one is in secret_key_fallbacks"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause_until_it_is_mended(path, watch, caplog, old, new, cause):
    before = watch.current.settings
    path.write_text(FILE.replace(old, new))
    assert settled(watch) == (before, True, ()) and cause in caplog.text
    path.write_text(FILE)
    assert settled(watch) == (before, False, ())


def test_a_secret_that_is_missing_or_empty_is_waited_for(path, watch):
    path.write_text(FILE.replace('"token"', '"later"'))
    assert settled(watch).is_refused
    (path.parent / "later").write_text("\n")
    assert settled(watch).is_refused
    (path.parent / "later").write_text("\ufeffr8_later\r\n")
    assert token_of(settled(watch)) == "r8_later"


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("[routes", "[timing]\nlease_seconds = 99\n[routes", "timing.lease_seconds"),
        ("[routes", "[server]\nport = 1\n[routes", "server.port"),
        ('[providers.spare]\nkind = "replicate"\napi_key = "r8_spare"', "", "providers.spare"),
        ('kind = "replicate"', 'kind = "runpod"', "providers.spare.kind"),
        ("targets", 'completions_topic = "own"\ntargets', "routes.paint.completions_topic"),
        ("[routes", '[tenants.acme]\ncompletions_topic = "own"\n[routes', "tenants.acme"),
    ],
)
def test_a_change_that_needs_a_restart_is_named_and_the_rest_is_taken(path, watch, caplog, old, new, named):
    path.write_text(FILE.replace("= 100", "= 7"))
    expected = settled(watch).settings
    path.write_text(FILE)
    settled(watch)
    path.write_text(FILE.replace(old, new).replace("= 100", "= 7"))
    assert settled(watch) == (expected, False, (named,)) and f"not in effect: {named}." in caplog.text
    path.write_text(FILE)
    assert settled(watch).needs_restart == ()


def test_keys_come_from_files_and_variables_and_stay_out_of_the_log(tmp_path):
    (tmp_path / "key").write_text(f"{NEW}\n")
    variables = SERVERS | {"JOBRELAY_SECRET_KEY_FILE": str(tmp_path / "key")}
    for text, fallbacks in (("", ()), (f"{OLD}\r\n\r\n{'x' * 16}\n{NEW}", (OLD, "x" * 16))):
        (tmp_path / "others").write_text(text)
        settings = load_settings(None, variables | {"JOBRELAY_SECRET_KEY_FALLBACKS_FILE": str(tmp_path / "others")})
        assert settings.secret_keys == (NEW, *fallbacks)
    assert Redactor(settings)(f"{OLD} {NEW}") == "*** ***"
    for wrong, cause in ((f"{'a' * 32},{'b' * 32}", "one key a line"), ("short", "at least 16")):
        with pytest.raises(SettingsError, match=cause):
            load_settings(None, variables | {"JOBRELAY_SECRET_KEY_FALLBACKS": wrong})
