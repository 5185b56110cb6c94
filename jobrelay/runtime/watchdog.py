"""Notices work that neither ends nor fails, such as a query to a server that has frozen."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

# Above the sum of the time limits within any one step.
STUCK_SECONDS = 120

_under_way: dict[object, tuple[str, float]] = {}


@contextmanager
def watched(name: str) -> Iterator[None]:
    token = object()
    _under_way[token] = name, time.monotonic()
    try:
        yield
    finally:
        del _under_way[token]


def stuck() -> list[str]:
    too_old = time.monotonic() - STUCK_SECONDS
    return sorted({name for name, since in _under_way.values() if since < too_old})
