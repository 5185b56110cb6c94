"""The live consumer of `provider-events`, and the only module that knows Faust.

Faust's usual ways of consuming ack an event whose handling raised, and a missing ack does not hold
its commit back. So events are acked by hand, in order, after the ledger has them, and nothing is
ever skipped: a batch is retried until it is written, or the process exits.
"""

import asyncio
import tempfile
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

import faust
from faust.streams import _CStreamIterator
from mode.threads import ServiceThread, WorkerThread

from jobrelay.kafka.topics import EVENTS, PROCESSOR_GROUP, topic
from jobrelay.runtime.batching import Pacer
from jobrelay.runtime.loops import despite_outages
from jobrelay.schemas.errors import JobrelayError, Unavailable
from jobrelay.schemas.settings import KafkaSettings
from jobrelay.streams.processor import LogRecord

BATCH_MAX = 1000
STOP_SECONDS = 4

Write = Callable[[Sequence[LogRecord]], Awaitable[None]]


class _DaemonThread(WorkerThread):
    """A consumer thread that did not stop must not keep the process alive."""

    def start(self) -> None:
        self.daemon = True
        super().start()


ServiceThread.Worker = _DaemonThread


def _app(kafka: KafkaSettings, folder: str) -> Any:
    session = kafka.session_timeout_seconds
    return faust.App(
        topic(kafka, PROCESSOR_GROUP),
        broker=[f"kafka://{server.strip()}" for server in kafka.bootstrap_servers.split(",")],
        loop=asyncio.get_running_loop(),
        env={},  # Or BROKER_URL would override our settings.
        datadir=folder,
        key_serializer="raw",
        value_serializer="raw",
        web_enabled=False,
        topic_disable_leader=True,
        topic_allow_declare=False,
        table_standby_replicas=0,
        consumer_auto_offset_reset="earliest",
        stream_wait_empty=False,
        stream_buffer_maxsize=16384,
        broker_commit_interval=1.0,
        broker_session_timeout=session,
        broker_heartbeat_interval=session / 6,
        broker_rebalance_timeout=session,
        broker_request_timeout=session + 5,
    )


async def consume(kafka: KafkaSettings, write: Write, stop: asyncio.Event) -> None:
    """Feed `write` until `stop`. Raises `Unavailable` if Faust gives up; a new call resumes from the last commit."""
    if _CStreamIterator is None:
        # The pure-Python iterator acks the events that it discards during a rebalance.
        raise JobrelayError("Faust's compiled extensions are missing. Install faust-streaming from a wheel.")
    waiting: asyncio.Queue[tuple[Any, Any]] = asyncio.Queue(BATCH_MAX)
    reentered = asyncio.Event()
    entries = 0

    async def agent(stream: Any) -> None:
        nonlocal entries
        entries += 1
        if entries > 1:
            # Faust restarts a failed agent without seeking back, which would skip events.
            reentered.set()
            await asyncio.Future()
        manual = stream.noack()
        async for event in manual.events():
            await waiting.put((manual, event))

    with tempfile.TemporaryDirectory(prefix="jobrelay-faust-") as folder:
        app = _app(kafka, folder)
        app.agent(app.topic(topic(kafka, EVENTS), key_type=bytes, value_type=bytes), name="processor")(agent)
        app.finalize()
        writing = asyncio.create_task(_write_batches(waiting, write))
        starting = asyncio.create_task(app.start())
        ends = [writing, *map(asyncio.create_task, (_until_failed(app, starting), stop.wait(), reentered.wait()))]
        try:
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if writing.done():
                writing.result()
        finally:
            for task in ends:
                task.cancel()
            await _shut_down(app, starting)
    cause = app.crash_reason or (starting.exception() if starting.done() and not starting.cancelled() else None)
    if not stop.is_set():
        raise Unavailable(f"The Kafka consumer stopped: {cause!r}")


async def _until_failed(app: Any, starting: asyncio.Task[None]) -> None:
    await asyncio.wait([starting])
    if not starting.cancelled() and starting.exception() is None:
        await app.wait_until_stopped()


async def _shut_down(app: Any, starting: asyncio.Task[None]) -> None:
    """Faust swallows cancellation, and hangs if it is cut off while starting. So ask, wait a while, and leave."""
    await asyncio.wait([starting], timeout=STOP_SECONDS)
    await asyncio.wait([asyncio.create_task(app.stop())], timeout=STOP_SECONDS)
    starting.cancel()


async def _write_batches(waiting: asyncio.Queue[tuple[Any, Any]], write: Write) -> None:
    """Our own batching, because Faust's either waits a fixed time or wakes that often while idle."""
    pacer = Pacer(items_per_job=3)
    while True:
        batch = [await waiting.get()]
        await pacer.wait()
        batch += [waiting.get_nowait() for _ in range(waiting.qsize())]
        pacer.count(len(batch), full=len(batch) >= BATCH_MAX)
        records = [(it.partition, it.offset, it.value or b"") for it in (event.message for _, event in batch)]
        await despite_outages("The processor", partial(write, records))
        for stream, event in batch:
            await stream.ack(event)
