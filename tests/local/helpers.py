import psutil
import psycopg
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from jobrelay.local.child import is_alive


def query(postgres, statement):
    with psycopg.connect(postgres.url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.fetchone()[0] if cursor.description else None


def write_notes(servers):
    query(servers.postgres, "CREATE TABLE notes AS SELECT 'kept' AS note")
    config = {"bootstrap.servers": servers.kafka.bootstrap_servers}
    admin = AdminClient(config)
    admin.create_topics([NewTopic("notes", 1)])["notes"].result(30)
    producer = Producer({**config, "transactional.id": "notes"})
    producer.init_transactions(30)
    producer.begin_transaction()
    producer.produce("notes", b"kept")
    producer.commit_transaction(30)


def assert_notes_kept(servers):
    assert query(servers.postgres, "SELECT note FROM notes") == "kept"
    consumer = Consumer({"bootstrap.servers": servers.kafka.bootstrap_servers, "group.id": "notes"})
    try:
        consumer.assign([TopicPartition("notes", 0, 0)])
        assert consumer.poll(30).value() == b"kept"
    finally:
        consumer.close()


def living(processes):
    return [process for process in processes if is_alive(process)]


def own_children():
    """Not theirs too, since a PostgreSQL that other tests use starts processes at any time."""
    return set(living(psutil.Process().children()))


def descendants(pid):
    return set(living(psutil.Process(pid).children(recursive=True)))
