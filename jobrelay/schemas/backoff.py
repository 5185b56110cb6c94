"""How long to wait before trying again."""

import zlib

_JITTER = 0.2


def backoff_seconds(tries: int, first: float, longest: float, *, growth: float = 2, seed: str = "") -> float:
    return min(longest, first * growth ** min(tries, 60)) * jitter(tries, seed)


def jitter(tries: int, seed: str) -> float:
    """A factor that takes up to a fifth off a wait. It comes from `seed`, which keeps `decide` pure."""
    return 1 - _JITTER * zlib.crc32(f"{tries}{seed}".encode()) / 0xFFFFFFFF
