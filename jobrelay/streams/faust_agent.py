"""The live consumer of `provider-events`, and the only module that uses Faust or mode.

No offset is committed before the ledger has its record. Faust's usual ways of consuming ack an event whose handling
raised, and a missing ack does not hold its commit back. So events are acked here, in order, after the write. A batch is
retried until it is written, or the consumer starts again from its last commit. After a rebalance, the old and the new
owner of a partition may both write a record, which the processor allows.

`_RunConsumer` overrides private methods, because Faust's public stream takes 71 µs of CPU a record, against 6 µs.
"""

import asyncio
import logging
import tempfile
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import faust
import faust.auth
from faust.streams import _CStreamIterator
from faust.tables import TableManager
from faust.transport.drivers.aiokafka import Consumer
from mode.threads import ServiceThread, WorkerThread

from jobrelay.kafka.clients import tunable_options
from jobrelay.kafka.tls import tls_context
from jobrelay.kafka.token_provider import TokenProvider
from jobrelay.kafka.topics import EVENTS, topic
from jobrelay.runtime.batching import Pacer
from jobrelay.runtime.loops import despite_outages
from jobrelay.schemas.errors import JobrelayError, Unavailable
from jobrelay.settings import KafkaSettings
from jobrelay.streams.processor import WINDOW_BYTES, LogRecord, RecordsSkipped

STOP_SECONDS = 4
SILENT_SESSIONS_MAX = 4

Write = Callable[[Sequence[LogRecord]], Awaitable[None]]


class _DaemonThread(WorkerThread):
    """This thread is a daemon, so that a consumer that fails to stop cannot keep the process alive."""

    def start(self) -> None:
        self.daemon = True
        super().start()

    def run(self) -> None:
        with suppress(asyncio.CancelledError):  # aiokafka raises this when it is closed while a broker is down.
            super().run()


ServiceThread.Worker = _DaemonThread


class _Backlog:
    """Holds the events that are fetched and not yet in the ledger. Fetching waits while it is full."""

    def __init__(self) -> None:
        self.has_room = asyncio.Event()
        self.has_room.set()
        self.polled_at = time.monotonic()
        self._events: list[Any] = []
        self._has_events = asyncio.Event()
        self._bytes = 0

    def add(self, event: Any) -> None:
        self._events.append(event)
        self._has_events.set()
        self._bytes += sum(len(value) + 100 for _, _, value in event.message.value)
        if self._bytes >= WINDOW_BYTES:
            self.has_room.clear()

    async def write_to(self, write: Write) -> None:
        """Write events in batches. Faust's own batching either waits a fixed time or wakes that often while idle."""
        pacer = Pacer(items_per_job=3)
        while True:
            await self._has_events.wait()
            await pacer.wait()
            events, self._events, self._bytes = self._events, [], 0
            records: list[LogRecord] = [record for event in events for record in event.message.value]
            pacer.count(len(records), full=not self.has_room.is_set())
            self._has_events.clear()
            self.has_room.set()
            await despite_outages("The processor", partial(write, records))
            for event in events:
                event.ack()


class _RunConsumer(Consumer):
    """Makes one event of each partition's run of fetched records, under the offset of the last.

    Faust spends four tasks and several turns of the event loop on an event, and bounds its buffer by count alone.
    """

    logger = logging.getLogger("faust.consumer")  # Otherwise Faust's messages would be logged under this module's name.
    backlog: _Backlog

    async def _wait_next_records(self, timeout: float) -> Any:
        self.backlog.polled_at = time.monotonic()
        return await super()._wait_next_records(timeout)

    async def _getmany(self, active_partitions: Any, timeout: float) -> Any:
        if not self.backlog.has_room.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self.backlog.has_room.wait(), timeout)
            return {}
        fetched = await super()._getmany(active_partitions, timeout)
        return {partition: [run] for partition, run in fetched.items() if run}

    def _to_message(self, tp: Any, record: Any) -> Any:
        message: Any = super()._to_message(tp, record[-1])
        message.value = [(it.partition, it.offset, it.value or b"") for it in record]
        return message

    async def _add_gap(self, tp: Any, offset_from: int, offset_to: int) -> None:
        """One event stands for a run of records, so skipped offsets are not a gap for Faust to track."""

    def _new_offset(self, tp: Any) -> int | None:
        """Commit past the highest ack. Records are written in order, so all earlier ones are in the ledger too."""
        highest = max(self._acked[tp], default=None)
        self._acked[tp].clear()
        self._acked_index[tp].clear()
        return None if highest is None else highest + 1


class _NoTables(TableManager):
    logger = logging.getLogger("faust.tables")

    async def sleep(self, *_: Any, **__: Any) -> None:
        """Faust waits a second for tables to be declared before it joins its group. We declare none."""


def _credentials(kafka: KafkaSettings) -> Any:
    context = tls_context(kafka)
    if kafka.uses_tokens:
        return faust.auth.OAuthCredentials(oauth_cb=TokenProvider(kafka), ssl_context=context)
    if kafka.password is None:
        return context and faust.SSLCredentials(context)
    return faust.SASLCredentials(
        username=kafka.username,
        password=kafka.password.get_secret_value(),
        mechanism=kafka.sasl_mechanism,
        ssl_context=context,
    )


def _app(kafka: KafkaSettings, group: str, folder: str, backlog: _Backlog) -> Any:
    session, options = kafka.session_timeout_seconds, tunable_options(kafka)
    app: Any = faust.App(
        group,
        broker=[f"kafka://{server.strip()}" for server in kafka.bootstrap_servers.split(",")],
        broker_credentials=_credentials(kafka),
        broker_client_id=options["client.id"],
        consumer_connections_max_idle_ms=int(options["connections.max.idle.ms"]),
        consumer_metadata_max_age_ms=int(options["topic.metadata.refresh.interval.ms"]),
        loop=asyncio.get_running_loop(),
        env={},  # Otherwise a BROKER_URL variable would override our settings.
        datadir=folder,
        key_serializer="raw",
        value_serializer="raw",
        web_enabled=False,
        topic_disable_leader=True,
        topic_allow_declare=False,
        table_standby_replicas=0,
        TableManager=_NoTables,
        consumer_auto_offset_reset="earliest",
        stream_wait_empty=False,
        broker_commit_interval=1.0,
        broker_session_timeout=session,
        broker_heartbeat_interval=session / 8,
        broker_rebalance_timeout=session,
        broker_request_timeout=session + 5,
    )
    app.transport.Consumer = _RunConsumer
    app.consumer.backlog = backlog
    return app


async def consume(kafka: KafkaSettings, group: str, write: Write, stop: asyncio.Event) -> None:
    """Feed `write` until `stop`. Raises `Unavailable` if Faust gives up; a new call resumes from the last commit."""
    if _CStreamIterator is None:
        # The pure-Python iterator acks the events that it discards during a rebalance.
        raise JobrelayError("Faust's compiled extensions are missing. Install faust-streaming from a wheel.")
    backlog, reentered = _Backlog(), asyncio.Event()
    entries = 0

    async def agent(stream: Any) -> None:
        nonlocal entries
        entries += 1
        if entries > 1:
            # Faust restarts a failed agent without seeking back, which would skip events.
            reentered.set()
            await asyncio.Future()
        async for event in stream.noack().events():
            backlog.add(event)

    with tempfile.TemporaryDirectory(prefix="jobrelay-faust-") as folder:
        app = _app(kafka, group, folder, backlog)
        app.agent(app.topic(topic(kafka, EVENTS), key_type=bytes, value_type=bytes), name="processor")(agent)
        app.finalize()
        starting = asyncio.create_task(app.start())
        failing = [asyncio.create_task(backlog.write_to(write)), asyncio.create_task(_notice_silence(kafka, backlog))]
        ends = [*failing, *map(asyncio.create_task, (_until_failed(app, starting), stop.wait(), reentered.wait()))]
        try:
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            for task in failing:
                if task.done():
                    task.result()
        except RecordsSkipped as error:
            raise Unavailable("The Kafka consumer starts again", error) from None
        finally:
            for end in ends:
                end.cancel()
            await _shut_down(app, starting)
    cause = app.crash_reason or (starting.exception() if starting.done() and not starting.cancelled() else None)
    if not stop.is_set():
        raise Unavailable("The Kafka consumer stopped", f"{cause!r}")


async def _notice_silence(kafka: KafkaSettings, backlog: _Backlog) -> None:
    """Raise if Faust stops polling. It polls every second, but it can wait forever in a rebalance."""
    limit = max(SILENT_SESSIONS_MAX * kafka.session_timeout_seconds, 20)
    while time.monotonic() - backlog.polled_at < limit:
        await asyncio.sleep(limit / 4)
    raise Unavailable("The Kafka consumer starts again", f"it has not polled for {limit:g} seconds")


async def _until_failed(app: Any, starting: asyncio.Task[None]) -> None:
    await asyncio.wait([starting])
    if not starting.cancelled() and starting.exception() is None:
        await app.wait_until_stopped()


async def _shut_down(app: Any, starting: asyncio.Task[None]) -> None:
    """Ask Faust to stop, and wait a limited time. It ignores cancellation, and hangs if stopped while starting."""
    await asyncio.wait([starting], timeout=STOP_SECONDS)
    await asyncio.wait([asyncio.create_task(app.stop())], timeout=STOP_SECONDS)
    starting.cancel()
