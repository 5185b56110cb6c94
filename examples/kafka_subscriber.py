"""Reads completions with plain confluent-kafka. `jobrelay.client.Subscriber` does the same for you.

python examples/kafka_subscriber.py BOOTSTRAP_SERVERS [TOPIC]
"""

import json
import sys

from confluent_kafka import Consumer


def main(servers, topic="jobrelay.completions"):
    consumer = Consumer(
        {
            "bootstrap.servers": servers,
            "group.id": f"{topic}.kafka-example",
            "auto.offset.reset": "earliest",
            # Any other level also shows events of transactions that were aborted.
            "isolation.level": "read_committed",
            # Store an offset only once its event is handled.
            "enable.auto.offset.store": False,
        }
    )
    consumer.subscribe([topic])
    try:
        while True:
            message = consumer.poll(1)
            if message is None:
                continue
            if message.error():
                print(message.error(), file=sys.stderr)
                continue
            event = json.loads(message.value())
            # After a restart the last events can come again, so make this step idempotent by event["id"].
            print(event["id"], event["data"]["state"], flush=True)
            consumer.store_offsets(message)
    finally:
        consumer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
