"""confluent-kafka under asyncio, as Confluent shows it: a thread polls, and a future waits for each ack."""

import asyncio
import threading

from confluent_kafka import KafkaError, KafkaException, Message, Producer

from bench.peers.settings import SETTINGS


class AckedProducer:
    """As durable as jobrelay's receiver: idempotent, and acknowledged by all replicas."""

    def __init__(self, linger_ms: float) -> None:
        self._producer = Producer(
            {
                "bootstrap.servers": SETTINGS["kafka"],
                "acks": "all",
                "enable.idempotence": True,
                "linger.ms": linger_ms,
                "socket.nagle.disable": True,
                "enable.metrics.push": False,
            }
        )
        threading.Thread(target=self._poll, daemon=True).start()

    async def send(self, key: str, value: bytes) -> None:
        loop = asyncio.get_running_loop()
        acked: asyncio.Future[KafkaError | None] = loop.create_future()

        def on_delivery(error: KafkaError | None, _: Message) -> None:
            loop.call_soon_threadsafe(acked.set_result, error)

        self._producer.produce(SETTINGS["topic"], value, key, on_delivery=on_delivery)
        if error := await acked:
            raise KafkaException(error)

    def _poll(self) -> None:
        while True:
            self._producer.poll(0.1)
