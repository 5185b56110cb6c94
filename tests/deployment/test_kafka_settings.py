"""Logins by token and client options, as far as they can be shown without a broker."""

import time
from concurrent.futures import Future
from types import SimpleNamespace

import pytest
from confluent_kafka import KafkaError, KafkaException

from jobrelay.kafka.clients import client_options, producer_options
from jobrelay.kafka.topic_faults import read_configs
from jobrelay.schemas import kafka_tokens
from jobrelay.schemas.errors import SettingsError, Unavailable
from jobrelay.schemas.kafka_security import KafkaSecurity
from jobrelay.schemas.kafka_tokens import Tokens
from jobrelay.settings import KafkaSettings
from jobrelay.settings.loading import check, read_tables
from tests.support.certificates import Authority
from tests.support.token_server import SECRET, TokenServer

OAUTH = {"sasl_mechanism": "OAUTHBEARER", "oauth_client_id": "a", "oauth_client_secret": "b"}
FILE = {"sasl_mechanism": "OAUTHBEARER", "oauth_token_file": "token"}


def kafka(**fields):
    return check(KafkaSettings, {"bootstrap_servers": "127.0.0.1:1", **fields})


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        (OAUTH, "needs oauth_client_id, oauth_client_secret, oauth_token_url; or else oauth_token_file"),
        (OAUTH | FILE | {"oauth_token_url": "https://127.0.0.1"}, "; or else"),
        (OAUTH | {"oauth_token_url": "http://127.0.0.1"}, "must start with https://"),
        ({"oauth_token_file": "token"}, "oauth_token_file needs sasl_mechanism to be OAUTHBEARER"),
        (FILE | {"username": "a", "password": "b"}, "password needs sasl_mechanism to be PLAIN"),
        (FILE | {"oauth_extensions": "logical_cluster=1"}, "only letters in a name"),
        (FILE | {"oauth_extensions": "a=1,auth=2"}, "oauth_extensions must be"),
        ({"sasl_mechanism": "AWS_MSK_IAM"}, "needs aws_region"),
        ({"sasl_mechanism": "AWS_MSK_IAM", "aws_region": "Ireland"}, "such as eu-west-1"),
        ({"options": {"compression.type": "zstd"}}, "none or gzip"),
        ({"options": {"connections.max.idle.ms": 0}}, "at least 1000"),
        ({"options": {"batch.size": "large"}}, 'kafka.options: Invalid value .* "batch.size"'),
        *[
            ({"options": {name: "0"}}, f"{name} cannot be set")
            for name in ("acks", "topic.request.required.acks", "enable.idempotence", "isolation.level", "partitioner")
        ],
    ],
)
def test_settings_that_cannot_work_or_would_break_a_guarantee_are_named(fields, said):
    with pytest.raises(SettingsError, match=said):
        client_options(kafka(**fields))


def test_options_come_from_the_file_and_variables_and_reach_the_clients_that_take_them(tmp_path):
    (tmp_path / "file").write_text(
        '[kafka.options]\nclient.id = "a"\n"socket.keepalive.enable" = false\nrequest.timeout.ms = 60000'
    )
    settings = kafka(**read_tables(tmp_path / "file", {"JOBRELAY_KAFKA__OPTIONS__CLIENT_ID": "b"})["kafka"])
    common = {"client.id": "b", "socket.keepalive.enable": "false"}
    assert common.items() <= client_options(settings).items() and "request.timeout.ms" not in client_options(settings)
    assert (common | {"request.timeout.ms": "60000", "acks": "all"}).items() <= producer_options(settings).items()


def test_a_broker_that_cannot_describe_a_topics_settings_is_no_outage():
    answer = Future()
    answer.set_exception(KafkaException(KafkaError(KafkaError._UNSUPPORTED_FEATURE)))
    admin = SimpleNamespace(describe_configs=lambda asked, request_timeout: dict.fromkeys(asked, answer))
    assert read_configs(admin, ["events"]) == {}


@pytest.fixture(scope="module")
def running_server(tmp_path_factory):
    with TokenServer(Authority(tmp_path_factory.mktemp("tokens"))) as server:
        yield server


@pytest.fixture
def server(running_server):
    running_server.reply = None
    return running_server


def test_a_token_is_renewed_halfway_and_outlasts_an_outage_of_its_server(server, monkeypatch):
    tokens, start = Tokens(KafkaSecurity(**server.login())), time.time()

    def at(seconds):
        monkeypatch.setattr(kafka_tokens, "time", SimpleNamespace(time=lambda: start + seconds))
        return tokens.current()

    first = at(0)
    assert first == at(1799) == (first[0], start + 3240)
    server.reply = 503, {}
    assert at(1801) == at(3239) == first
    with pytest.raises(Unavailable, match="answered 503"):
        at(3242)
    server.reply = None
    assert at(3250)[0] != first[0]
    server.reply, tokens.has_worked = (401, {}), True
    with pytest.raises(Unavailable, match="answered 401"):
        at(9000)


@pytest.mark.parametrize(
    ("changes", "reply", "error", "said"),
    [
        ({"oauth_client_secret": "wrong"}, None, SettingsError, r"401 \(invalid_client\)\. Check kafka"),
        ({}, (400, {"error": SECRET}), SettingsError, r"400\. Check kafka"),
        ({"ca_file": None}, None, Unavailable, "certificate verify failed"),
        ({}, (200, ["no token"]), Unavailable, "200 with no token"),
        ({}, (200, {"access_token": "a\x01b=c"}), SettingsError, "a bearer token cannot have"),
    ],
)
def test_a_token_that_cannot_be_had_names_the_cause_and_no_secret(server, changes, reply, error, said):
    server.reply = reply
    with pytest.raises(error, match=said) as raised:
        Tokens(KafkaSecurity(**server.login() | changes)).current()
    assert SECRET not in str(raised.value) and "Basic" not in str(raised.value)
