"""Sends records from the event loop, and tells each sender when the broker has it."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

from confluent_kafka import KafkaError, KafkaException, Message, Producer

from jobrelay.kafka.clients import log, producer_options, silent_log
from jobrelay.kafka.topics import unavailable
from jobrelay.runtime.batching import CALLER_GAP_SECONDS, Pacer
from jobrelay.schemas.errors import JobrelayError, Unavailable
from jobrelay.settings import KafkaSettings

# Providers wait only a few seconds for a webhook's answer.
DELIVERY_SECONDS = 3
RENEW_SECONDS = 1
BATCH_RECORDS = 256
QUEUE_KIB_MAX = 128 * 1024

Report = tuple[asyncio.Future[None], KafkaError | None]


class AsyncProducer:
    """It is not transactional, because Faust's offset handling needs a log without gaps.

    It is not idempotent either. A broker acks a batch that it takes for a repeat without writing it, and sequence
    numbers can start again after timeouts (librdkafka's issue 4134 reports such losses) or on a replaced cluster.
    A repeated or reordered event does no harm.

    After any error it starts afresh, since what it knows of the cluster may be of one that has been replaced.
    """

    def __init__(self, kafka: KafkaSettings) -> None:
        self._kafka = kafka
        self._options = {
            "enable.idempotence": False,
            "linger.ms": 0.5,
            "message.timeout.ms": DELIVERY_SECONDS * 1000,
            "queue.buffering.max.kbytes": QUEUE_KIB_MAX,
            "error_cb": self._on_error,
        }
        self._loop = asyncio.get_running_loop()
        # This one has no brokers. It stands in until a real one is made, which may have to wait for a token.
        self._producer = Producer({"logger": silent_log, "message.timeout.ms": DELIVERY_SECONDS * 1000})
        self._has_failed, self._renew_at = True, 0.0
        self._renewing, self._maker = asyncio.Lock(), ThreadPoolExecutor(1)
        self._starting = self._loop.create_task(self._renew())
        self._replaced: list[Producer] = []
        self._unsent: list[tuple[str, bytes, bytes, asyncio.Future[None]]] = []
        self._pacer = Pacer(items_per_job=3, gap_seconds_max=CALLER_GAP_SECONDS)
        self._reports: list[Report] = []
        self._closing = False
        self._thread = threading.Thread(target=self._collect_reports, name="kafka-reports", daemon=True)
        self._thread.start()

    def send(self, topic: str, key: bytes, value: bytes) -> asyncio.Future[None]:
        """The future raises `Unavailable` if no ack came. The record may have been written even so."""
        acked: asyncio.Future[None] = self._loop.create_future()
        self._unsent.append((topic, key, value, acked))
        if len(self._unsent) == 1:
            self._lingering = self._loop.create_task(self._linger())
        elif len(self._unsent) == BATCH_RECORDS and not self._has_failed:
            self._produce()
        return acked

    async def _linger(self) -> None:
        """Wait for more records, for a time that follows the load. No fixed `linger.ms` suits both quiet and busy."""
        await self._pacer.wait()
        if self._has_failed:
            await self._renew()
        self._produce()

    async def _renew(self) -> None:
        """This uses a thread, because a client that logs in with a token takes a second to make."""
        async with self._renewing:
            if self._closing or not self._has_failed or time.monotonic() < self._renew_at:
                return
            try:
                new = await self._loop.run_in_executor(self._maker, self._make)
            except (JobrelayError, KafkaException) as error:
                log.warning("No new producer can be made: %s", error)
            else:
                self._replaced.append(self._producer)
                self._producer, self._has_failed = new, False
            self._renew_at = time.monotonic() + RENEW_SECONDS

    def _make(self) -> Producer:
        return Producer(producer_options(self._kafka) | self._options)

    def _produce(self) -> None:
        records, self._unsent = self._unsent, []
        self._pacer.count(len(records))
        for topic, key, value, acked in records:
            if acked.cancelled():
                continue
            if self._closing:  # Another thread may be destroying the client.
                acked.set_exception(Unavailable("Kafka is unavailable", "this process is stopping"))
                continue
            try:
                self._producer.produce(topic, value, key, on_delivery=partial(self._on_report, acked))
            except BufferError:
                acked.set_exception(Unavailable("Kafka is unavailable", "too many events are waiting for it"))
            except KafkaException as error:
                self._has_failed = True
                acked.set_exception(unavailable(error))

    def _on_report(self, acked: asyncio.Future[None], error: KafkaError | None, _: Message) -> None:
        if error:
            self._has_failed = True
        self._reports.append((acked, error))

    def _on_error(self, _: KafkaError) -> None:
        self._has_failed = True

    def _collect_reports(self) -> None:
        while not self._closing:
            # A fatal error is raised here. The next send gets it too, and replaces the producer.
            with suppress(KafkaException):
                self._producer.poll(0.2)
            for producer in self._replaced[:]:
                with suppress(KafkaException):
                    producer.poll(0)
                if len(producer) == 0:
                    self._replaced.remove(producer)
            if self._reports:
                # Wake the event loop once for all the reports of this poll.
                reports, self._reports = self._reports, []
                self._loop.call_soon_threadsafe(_answer, reports)

    async def close(self) -> None:
        await self._starting
        self._closing = True
        await asyncio.to_thread(self._thread.join)
        self._maker.shutdown(wait=False)
        # Collection would not do it, since a process freezes the objects that it starts with.
        for producer in (*self._replaced, self._producer):
            producer.purge()
            await asyncio.to_thread(producer.close)


def _answer(reports: list[Report]) -> None:
    for acked, error in reports:
        if acked.cancelled():
            continue
        if error is None:
            acked.set_result(None)
        else:
            acked.set_exception(unavailable(error))
