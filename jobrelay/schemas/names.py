"""Ids, and the shapes of names that reach keys, paths and headers."""

import hashlib
import os
import time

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
    number = time.time_ns() // 1_000_000 << 80 | int.from_bytes(os.urandom(10))
    return f"{prefix}_{''.join([_PAIRS[number >> shift & 1023] for shift in _SHIFTS])}"


def job_prefix(tenant: str, job_id: str) -> str:
    return f"assets/{tenant}/{job_id}/"


def inbox_prefix(provider: str, subject: str) -> str:
    """A folder for each provider job, so that erasure finds it. Where no provider id can be read, our job's id."""
    return f"inbox/{hashlib.sha256(f'{provider} {subject}'.encode()).hexdigest()}/"
