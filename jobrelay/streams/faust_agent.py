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
from faust.contrib.asgi import faust_app_running
from faust.streams import _CStreamIterator

from jobrelay.kafka.topics import EVENTS, topic
from jobrelay.runtime.batching import Pacer
from jobrelay.runtime.loops import despite_outages
from jobrelay.schemas.errors import JobrelayError, Unavailable
from jobrelay.schemas.settings import KafkaSettings

BATCH_MAX = 1000
STOP_SECONDS = 10

Write = Callable[[Sequence[bytes]], Awaitable[None]]


def _app(kafka: KafkaSettings, folder: str) -> Any:
    session = kafka.session_timeout_seconds
    return faust.App(
        f"{kafka.topic_prefix}.processor",
        broker=[f"kafka://{server.strip()}" for server in kafka.bootstrap_servers.split(",")],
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
        writing = asyncio.create_task(_write_batches(waiting, write))
        running = asyncio.create_task(_run(app))
        ends = [writing, running, asyncio.create_task(stop.wait()), asyncio.create_task(reentered.wait())]
        try:
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            if writing.done():
                writing.result()
        finally:
            for task in ends:
                task.cancel()
            await asyncio.gather(*ends, return_exceptions=True)
    if not stop.is_set():
        cause = app.crash_reason or (None if running.cancelled() else running.exception())
        raise Unavailable(f"The Kafka consumer stopped: {cause!r}")


async def _run(app: Any) -> None:
    async with faust_app_running(app, discover=False, stop_timeout=STOP_SECONDS):
        await app.wait_until_stopped()


async def _write_batches(waiting: asyncio.Queue[tuple[Any, Any]], write: Write) -> None:
    """Our own batching, because Faust's either waits a fixed time or wakes that often while idle."""
    pacer = Pacer()
    while True:
        batch = [await waiting.get()]
        await pacer.wait()
        batch += [waiting.get_nowait() for _ in range(waiting.qsize())]
        pacer.count(len(batch), full=len(batch) >= BATCH_MAX)
        records = [event.message.value or b"" for _, event in batch]
        await despite_outages("The processor", partial(write, records))
        for stream, event in batch:
            await stream.ack(event)
