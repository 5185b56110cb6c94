"""Ids, and the shapes of names that reach keys, paths and headers."""

import hashlib
import os
import re
import time
from datetime import datetime

NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_-]{0,62}"
ULID_PATTERN = r"[0-9A-HJKMNP-TV-Z]{26}"
JOB_ID_PATTERN = f"job_{ULID_PATTERN}"
ASSET_ID_PATTERN = f"ast_{ULID_PATTERN}"
# Printable ASCII, and short enough for an index entry.
PROVIDER_JOB_ID_PATTERN = r"[!-~]{1,256}"

_CROCKFORD = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"
_PAIRS = [first + second for first in _CROCKFORD for second in _CROCKFORD]
_SHIFTS = range(120, -1, -10)


def new_id(prefix: str) -> str:
    """A ULID with 80 fresh random bits: ids sort by time, and one never gives away the next."""
    return _spelled(prefix, time.time_ns() // 1_000_000 << 80 | int.from_bytes(os.urandom(10)))


def first_id_at(prefix: str, moment: datetime) -> str:
    """Every id made from then on sorts after it."""
    return _spelled(prefix, max(0, int(moment.timestamp() * 1000)) << 80)


def _spelled(prefix: str, number: int) -> str:
    return f"{prefix}_{''.join([_PAIRS[number >> shift & 1023] for shift in _SHIFTS])}"


def reference(job_id: str, attempt: int) -> str:
    """Names an attempt in a provider's records, where it has a field for that. It authorizes nothing."""
    return f"{job_id}-{attempt}"


def read_reference(text: str) -> tuple[str, int] | None:
    parts = re.fullmatch(rf"({JOB_ID_PATTERN})-([1-9][0-9]{{0,5}})", text)
    return (parts[1], int(parts[2])) if parts else None


def job_prefix(tenant: str, job_id: str) -> str:
    return f"assets/{tenant}/{job_id}/"


def inbox_prefix(provider: str, subject: str) -> str:
    """A folder for each provider job, so that erasure finds it. Where no provider id can be read, our job's id."""
    return f"inbox/{hashlib.sha256(f'{provider} {subject}'.encode()).hexdigest()}/"
