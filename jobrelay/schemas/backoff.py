"""How long to wait before trying again."""

import zlib

_JITTER = 0.2


def backoff_seconds(tries: int, first: float, longest: float, *, growth: float = 2, seed: str = "") -> float:
    """Return an exponential delay, less up to a fifth. The jitter comes from `seed`, which keeps `decide` pure."""
    spread = zlib.crc32(f"{tries}{seed}".encode()) / 0xFFFFFFFF
    return min(longest, first * growth ** min(tries, 60)) * (1 - _JITTER * spread)
