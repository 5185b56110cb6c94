import pytest

from jobrelay.schemas.errors import SettingsError
from jobrelay.settings.loading import load_settings

FILE = """\
secret_key = "a key for tests, and for nothing else"
[database]
url = "postgresql://user:hunter2-password@db/jobs"
[kafka]
bootstrap_servers = "kafka:9092"
[storage]
url = "s3://bucket"
[providers.main-EU]
kind = "replicate"
api_key = "r8_secret"
"""


@pytest.fixture
def load(tmp_path):
    def load(text=FILE, **environ):
        path = tmp_path / "settings.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_settings(path, environ)

    return load


def test_variables_override_the_file(load):
    settings = load(
        JOBRELAY_KAFKA__TOPIC_PREFIX="other",
        JOBRELAY_PROVIDERS__MAIN_EU__CREATES_PER_SECOND="2.5",
        JOBRELAY_PROVIDERS__MAIN_EU__ASSET_HOSTS='["A.test", "*.b.test"]',
        JOBRELAY_PUBLIC_URL="",
        JOBRELAY_URL="for the client",
        JOBRELAY_PORT="tcp://set-by-kubernetes",
        JOBRELAY_SERVICE_PORT="8700",
        JOBRELAY_SERVICE_HOST="set-by-kubernetes",
    )
    account = settings.providers["main-EU"]
    assert (settings.kafka.topic_prefix, settings.public_url, settings.server.host) == ("other", None, "127.0.0.1")
    assert (account.creates_per_second, account.asset_hosts) == (2.5, ("a.test", "*.b.test"))


def test_a_variable_overrides_a_name_with_a_hyphen(load):
    text = FILE + '[telemetry]\notlp_headers = { X-Api-Key = "old" }'
    [(name, value)] = load(text, JOBRELAY_TELEMETRY__OTLP_HEADERS__X_API_KEY="new").telemetry.otlp_headers.items()
    assert (name.lower(), value.get_secret_value()) == ("x-api-key", "new")


def test_a_file_as_windows_saves_it_reads_the_same(load):
    assert load(b"\xef\xbb\xbf" + FILE.replace("\n", "\r\n").encode()) == load()


def test_the_token_alone_sets_up_replicate(load):
    assert list(load(REPLICATE_API_TOKEN="r8_x").providers) == ["main-EU"]
    account = load(FILE.partition("[providers")[0], REPLICATE_API_TOKEN="r8_x\n").providers["replicate"]
    assert (account.kind, account.api_key.get_secret_value()) == ("replicate", "r8_x")


@pytest.mark.parametrize(
    ("text", "environ", "message"),
    [
        (
            FILE + 'webhok_secret = "whsec_AAAA"',
            {},
            "main-EU.webhok_secret: no such setting. Did you mean webhook_secret?",
        ),
        (FILE.replace("[kafka]", "[kafak]"), {}, "kafak: no such setting. Did you mean kafka?"),
        (FILE + 'public_url = "https://x.test"', {}, "belongs at the top of the file"),
        (FILE + 'creates_per_second = "many"', {}, "creates_per_second: Input should be a valid number"),
        (FILE + "creates_per_second = true", {}, "creates_per_second"),
        (FILE + "creates_per_second = 0", {}, "greater than 0"),
        (FILE + 'asset_hosts = ["https://cdn.test"]', {}, "with no scheme or port"),
        (FILE + "oops\n", {}, "line 11"),
        (FILE.replace('"replicate"', '"replicat"'), {}, "kind must be one of: replicate, fal"),
        (FILE.replace("s3://bucket", "/data"), {}, "storage.url: must be s3://bucket or file:///path"),
        (FILE.replace("kafka:9092", "kafka://kafka:9092"), {}, "bootstrap_servers: must be host:port"),
        (FILE.encode("utf-16"), {}, "not UTF-8"),
        ("", {}, "database.url: missing. Set it in the settings file, or as JOBRELAY_DATABASE__URL."),
        ("", {}, "kafka.bootstrap_servers: missing."),
        (FILE, {"JOBRELAY_KAFKA__TOPIC_PREFX": "x"}, "Did you mean topic_prefix?"),
        (FILE, {"JOBRELAY_DATABASE_URL": "x"}, "Did you mean JOBRELAY_DATABASE__URL?"),
        (FILE, {"JOBRELAY_PUBLIC_URL": "http://jobs.test"}, "https:// unless its host is loopback"),
        (FILE, {"JOBRELAY_SECRET_KEY": "hunter2"}, "secret_key"),
    ],
)
def test_a_mistake_is_named_and_no_secret_is_shown(load, text, environ, message):
    with pytest.raises(SettingsError) as error:
        load(text, **environ)
    assert message in str(error.value)
    assert not any(secret in str(error.value) for secret in ("hunter2", "r8_secret", "whsec_AAAA"))
