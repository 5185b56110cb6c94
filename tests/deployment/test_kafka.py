import asyncio
import shlex
from types import SimpleNamespace

import orjson
import pytest
from confluent_kafka.admin import NewTopic

from jobrelay.client import Subscriber
from jobrelay.kafka.admin import connect
from jobrelay.kafka.tls import tls_context
from jobrelay.kafka.topic_faults import find_faults
from jobrelay.kafka.topics import check_topics
from jobrelay.operations.doctor.kafka import check_kafka
from jobrelay.schemas.errors import JobrelayError, SettingsError, Unavailable
from jobrelay.settings import KafkaSettings
from jobrelay.settings.loading import check
from jobrelay.streams.faust_agent import consume
from tests.support.certificates import Authority
from tests.support.relay import Cluster, Relay
from tests.support.secure_kafka import SecureKafka, documented_acls
from tests.support.waiting import eventually


@pytest.fixture
async def secure(cluster, tmp_path):
    """An installation that the administrator has migrated, and the broker."""
    kafka = SecureKafka(tmp_path / "kafka")
    await asyncio.gather(asyncio.to_thread(kafka.start), asyncio.to_thread(cluster.ensure_running))
    try:
        async with Relay(Cluster(SimpleNamespace(kafka=kafka, postgres=cluster.postgres)), tmp_path) as relay:
            yield relay, kafka
    finally:
        kafka.kill()


def log_in(relay, fields):
    unset = dict.fromkeys(["username", "password", "sasl_mechanism", "cert_file", "key_file", "key_password"])
    relay.configure({f"kafka.{name}": value for name, value in (unset | fields).items()})


def first_completion(relay, fields):
    with Subscriber(group="my-service", topic=f"{relay.name}.completions", **fields) as events:
        return next(iter(events))


async def acl_advice(relay):
    (finding,) = [it async for it in check_kafka(relay.settings) if it.check == "acls"]
    return finding.fix


async def test_a_cluster_with_tls_logins_and_only_the_documented_acls(secure, tmp_path):
    relay, kafka = secure
    await kafka.allow_only(documented_acls("jobrelay"), relay.name)
    log_in(relay, kafka.by_password())
    await relay.start()
    jobs = await relay.assert_promises(await relay.submit_many(5))
    migrated, tailed = await asyncio.gather(relay.command("migrate"), relay.command("tail", "--no-follow", "--json"))
    assert migrated.stderr == "Everything is up to date.\n"
    assert {orjson.loads(line)["subject"] for line in tailed.stdout.splitlines()} == {job.job_id for job in jobs}

    assert await acl_advice(relay) is None

    for fields in (kafka.by_certificate(), kafka.by_password() | {"sasl_mechanism": "PLAIN"}):
        await relay.stop_all()
        log_in(relay, fields)
        await relay.start()
        assert (await relay.run()).state == "completed"
    await relay.stop_all()

    await asyncio.gather(each_wrong_setting_is_named(relay, kafka, tmp_path), faust_checks_the_host_name(relay, kafka))
    await kafka.allow_only([("Topic", "prefixed", "jobrelay.", ["Read"])], relay.name)
    log_in(relay, kafka.by_password())
    advice = await acl_advice(relay)
    assert all(it in advice for it in ("Write on the topic", "Read on the groups", "Write on the transactional ids"))
    assert "Read on the topic" not in advice
    await kafka.allow_only(documented_acls("jobrelay"), relay.name)
    await topics_of_someone_else(relay, kafka)

    await kafka.allow_only(documented_acls("A subscriber"), relay.name)
    assert (await asyncio.to_thread(first_completion, relay, kafka.by_password())).data.state == "completed"


async def each_wrong_setting_is_named(relay, kafka, folder):
    good = kafka.by_password()
    mutual = {"bootstrap_servers": kafka.by_certificate()["bootstrap_servers"], "ca_file": good["ca_file"]}
    wrongs = [
        (good | {"password": "not the password"}, "refuses the login"),
        (good | {"password": "not the password", "sasl_mechanism": "PLAIN"}, "refuses the login"),
        (good | {"sasl_mechanism": "SCRAM-SHA-256"}, "does not offer this way"),
        (good | {"ca_file": Authority(folder, "stranger").file}, "not trusted"),
        (good | {"ca_file": None}, "not trusted"),
        (good | {"bootstrap_servers": good["bootstrap_servers"].replace("127.0.0.1", "localhost")}, "another host"),
        (mutual, "client certificate"),
    ]

    def refused(fields, cause):
        with pytest.raises(SettingsError, match=cause):
            connect(KafkaSettings(**fields), 30)

    def subscriber_refused():
        with pytest.raises(SettingsError, match="refuses the login"):
            first_completion(relay, wrongs[0][0])

    await asyncio.gather(asyncio.to_thread(subscriber_refused), *(asyncio.to_thread(refused, *it) for it in wrongs))
    log_in(relay, wrongs[0][0])
    said = (await relay.command("tail", expect=1)).stderr
    assert "kafka.password" in said and "not the password" not in said


async def faust_checks_the_host_name(relay, kafka):
    fields = kafka.by_password()
    fields["bootstrap_servers"] = fields["bootstrap_servers"].replace("127.0.0.1", "localhost")
    with pytest.raises(Unavailable, match="Unable to bootstrap"):
        await consume(
            KafkaSettings(topic_prefix=relay.name, **fields), f"{relay.name}.processor", None, asyncio.Event()
        )


async def topics_of_someone_else(relay, kafka):
    prefix, admin = f"{relay.name}.theirs", kafka.admin()
    log_in(relay, kafka.by_password() | {"topic_prefix": prefix})
    with pytest.raises(JobrelayError, match="lacks the topics"):
        await asyncio.to_thread(check_topics, relay.settings, 30)
    heading, *orders = (await relay.command("migrate", expect=1)).stderr.splitlines()
    assert "refuses to create topics" in heading

    # They follow the orders, with two slips.
    topics = {}
    for words in map(shlex.split, orders):
        config = dict(word.split("=") for word in words[7::2])
        topics[words[1]] = NewTopic(words[1], int(words[3]), int(words[5]), config=config)
    topics[f"{prefix}.publisher-markers"].config["cleanup.policy"] = "delete"
    topics[f"{prefix}.transitions"].config["retention.ms"] = "604800000"
    for creation in admin.create_topics(list(topics.values())).values():
        creation.result()
    await eventually(lambda: topics.keys() <= admin.list_topics(timeout=30).topics.keys())

    warning, _, error = (await relay.command("migrate", expect=1)).stderr.splitlines()
    assert warning.startswith(f"Warning: {prefix}.transitions: it keeps events 7 days")
    assert f"{prefix}.publisher-markers" in error and error.endswith("Set cleanup.policy=compact.")

    await kafka.allow_only(documented_acls("jobrelay") + documented_acls("`migrate`, optionally"), relay.name)
    relay.configure({"tenants.acme.completions_topic": f"{prefix}.acme"})
    assert (await relay.command("migrate")).stderr == f"Created the topic {prefix}.acme.\n"


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"username": "a"}, "both username and password"),
        ({"sasl_mechanism": "PLAIN"}, "needs a username"),
        ({"cert_file": "a"}, "both cert_file and key_file"),
        ({"tls": False, "ca_file": "a"}, "tls cannot be false"),
        ({"ca_file": "missing.pem"}, "kafka.ca_file: missing.pem"),
        ({"cert_file": __file__, "key_file": __file__}, "kafka.cert_file and kafka.key_file"),
    ],
)
def test_security_settings_that_cannot_work_are_named(fields, said):
    with pytest.raises(SettingsError, match=said):
        tls_context(check(KafkaSettings, {"bootstrap_servers": "127.0.0.1:1", **fields}))


def test_a_password_is_encrypted_unless_asked_otherwise_and_never_shown():
    login = {"bootstrap_servers": "127.0.0.1:1", "username": "a", "password": "the password"}
    assert [KafkaSettings(**login, tls=tls).protocol for tls in (None, False)] == ["SASL_SSL", "SASL_PLAINTEXT"]
    assert "the password" not in repr(KafkaSettings(**login))


def test_a_subscriber_reads_the_variables_of_the_servers(monkeypatch):
    monkeypatch.setenv("JOBRELAY_KAFKA__USERNAME", "a")
    with pytest.raises(SettingsError, match="both username and password"):
        Subscriber("127.0.0.1:1", "group")


@pytest.mark.parametrize(
    ("replicas", "config", "fixes"),
    [
        (3, {}, []),
        (1, {"min.insync.replicas": "1"}, ["Reassign it to 3 replicas."]),
        (3, {"min.insync.replicas": "1"}, ["Set min.insync.replicas=2."]),
        (3, {"min.insync.replicas": "3"}, ["Set min.insync.replicas=2."]),
        (3, {"unclean.leader.election.enable": "true"}, ["Set unclean.leader.election.enable=false."]),
        (3, {"cleanup.policy": "compact,delete"}, ["Set cleanup.policy=delete."]),
        (3, {"retention.ms": "-1", "segment.ms": "9"}, ["Set retention.ms=5.", "Set segment.ms=1."]),
        (3, {"retention.bytes": "9", "max.message.bytes": "9"}, ["Set retention.bytes=-1.", "Set max.message.bytes="]),
    ],
)
def test_faults_of_a_topic_on_three_brokers(replicas, config, fixes):
    partitions = {0: SimpleNamespace(replicas=range(replicas))}
    cluster = SimpleNamespace(brokers=range(3), topics={"log": SimpleNamespace(partitions=partitions)})
    wanted = {"cleanup.policy": "delete", "retention.ms": "5", "segment.ms": "1"}
    faults = find_faults(cluster, {"log": wanted}, {"log": {"min.insync.replicas": "2", **config}})
    assert all(fault.fix.startswith(fix) for fault, fix in zip(faults, fixes, strict=True))
