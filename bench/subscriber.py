"""A `read_committed` subscriber, which tells the driver when it has each job's completion."""

import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

import orjson

from bench.load import Driver
from bench.topics import Topics


@contextmanager
def subscribed(topics: Topics, name: str, driver: Driver) -> Iterator[None]:
    def read() -> None:
        while not stop.is_set():
            if (first := consumer.poll(0.2)) is not None:
                messages, now = (first, *consumer.consume(1000, 0)), time.time_ns()
                keys = (orjson.loads(it.value())["data"]["request_key"] for it in messages if not it.error())
                driver.completions.write("".join(f"{key} {now}\n" for key in keys).encode())

    stop, thread = threading.Event(), threading.Thread(target=read)
    with closing(topics.consumer(f"{name}.subscriber")) as consumer:
        consumer.assign(topics.partitions(name))
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
