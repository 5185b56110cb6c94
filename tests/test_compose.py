"""docker-compose.yml, as Compose's `config` command reads it. No container is started."""

import json
import shutil
import subprocess
from urllib.parse import urlsplit

import pytest

from jobrelay.local.fetch import fetch_conda
from jobrelay.settings.loading import load_settings

SECRET = {"JOBRELAY_SECRET_KEY": "0123456789abcdef" * 4}


@pytest.fixture(scope="module")
def project(pytestconfig, tmp_path_factory):
    """A copy, so that a developer's own .env plays no part."""
    folder = tmp_path_factory.mktemp("compose")
    shutil.copy(pytestconfig.rootpath / "docker-compose.yml", folder)
    return folder


@pytest.fixture(scope="module")
def compose_config(project):
    compose = shutil.which("docker-compose") or fetch_conda("docker-compose") / "bin/docker-compose"

    def run(**variables):
        (project / ".env").write_text("".join(f"{name}={value}\n" for name, value in variables.items()))
        command = [compose, "config", "--format", "json"]
        return subprocess.run(command, cwd=project, env={}, capture_output=True, text=True)

    return run


def services_in(result):
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


@pytest.fixture(scope="module")
def services(compose_config):
    return services_in(compose_config(**SECRET))


def test_the_api_and_kafka_are_published_on_loopback_only(services):
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {f"{port['host_ip']}:{port['published']}" for port in ports} == {
        "127.0.0.1:8700",
        "127.0.0.1:9092",
    }
    assert "HOST://127.0.0.1:9092" in services["kafka"]["environment"]["KAFKA_ADVERTISED_LISTENERS"]


def test_jobrelay_starts_after_a_migration_on_healthy_servers(services):
    assert {name for name in services if "healthcheck" not in services[name]} == {"migrate"}
    awaited = {name: need["condition"] for name, need in services["migrate"]["depends_on"].items()}
    assert awaited == dict.fromkeys(["kafka", "postgres", "s3"], "service_healthy")
    assert services["jobrelay"]["depends_on"]["migrate"]["condition"] == "service_completed_successfully"


def test_every_server_keeps_its_data_in_a_volume(services):
    for name in ("kafka", "postgres", "s3"):
        assert [(volume["type"], volume["source"]) for volume in services[name]["volumes"]] == [("volume", name)]
    assert services["kafka"]["environment"]["KAFKA_LOG_DIRS"] == services["kafka"]["volumes"][0]["target"]


def test_telemetry_is_off(services):
    assert "-master.telemetry=false" in services["s3"]["command"]


def test_the_settings_are_valid_and_fit_the_servers(services):
    settings = load_settings(path=None, environ=services["jobrelay"]["environment"])
    kafka, postgres, s3 = (services[name]["environment"] for name in ("kafka", "postgres", "s3"))
    assert (settings.server.host, settings.server.port, settings.public_url) == ("0.0.0.0", 8700, None)
    assert f"://{settings.kafka.bootstrap_servers}" in kafka["KAFKA_ADVERTISED_LISTENERS"]
    assert urlsplit(settings.database.url.get_secret_value()).password == postgres["POSTGRES_PASSWORD"]
    assert settings.storage.secret_key.get_secret_value() == s3["AWS_SECRET_ACCESS_KEY"]
    assert services["migrate"]["environment"] == services["jobrelay"]["environment"]


def test_a_replicate_token_alone_configures_the_provider(compose_config):
    services = services_in(compose_config(**SECRET, REPLICATE_API_TOKEN="r8_example"))
    settings = load_settings(path=None, environ=services["jobrelay"]["environment"])
    assert settings.providers["replicate"].api_key.get_secret_value() == "r8_example"


def test_a_second_provider_needs_only_a_settings_file_and_its_key(compose_config, project, monkeypatch):
    (project / "config").mkdir()
    (project / "config/jobrelay.toml").write_text("[providers.replicate]\n[providers.fal]\n")
    keys = {"REPLICATE_API_TOKEN": "r8_example", "JOBRELAY_PROVIDERS__FAL__API_KEY": "fal-example"}
    services = services_in(compose_config(**SECRET, **keys))
    for service in (services["migrate"], services["jobrelay"]):
        monkeypatch.chdir(next(it["source"] for it in service["volumes"] if it["target"] == service["working_dir"]))
        accounts = load_settings(path=None, environ=service["environment"]).providers.values()
        assert [it.api_key.get_secret_value() for it in accounts] == list(keys.values())


def test_there_is_no_default_secret_key(compose_config):
    result = compose_config()
    assert result.returncode != 0
    assert "JOBRELAY_SECRET_KEY" in result.stderr
