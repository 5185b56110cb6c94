"""A Faust agent that takes each event and does nothing with it, not even decode it."""

import asyncio
import gc
import sys

import faust
import uvloop


async def main(kafka: str, source: str, group: str) -> None:
    app = faust.App(
        group,
        broker=f"kafka://{kafka}",
        loop=asyncio.get_running_loop(),
        key_serializer="raw",
        value_serializer="raw",
        web_enabled=False,
        topic_disable_leader=True,
        topic_allow_declare=False,
        consumer_auto_offset_reset="earliest",
        stream_buffer_maxsize=16384,
        broker_commit_interval=1.0,
        cython_optimizations=True,
    )

    @app.agent(app.topic(source, key_type=bytes, value_type=bytes), name="nothing")
    async def do_nothing(stream: faust.StreamT[bytes]) -> None:
        app.sensors.remove(app.monitor)  # Faust adds it while starting, and it counts every event.
        async for _ in stream:
            pass

    app.finalize()
    gc.freeze()
    gc.set_threshold(50_000)
    await app.start()
    await app.wait_until_stopped()


uvloop.run(main(*sys.argv[1:]))
