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
TYPE_PATTERN = r"[a-z0-9.+-]+/(\*|[a-z0-9._+-]+)"
# A provider's id must be printable ASCII, and short enough for an index entry.
PROVIDER_JOB_ID_PATTERN = r"[!-~]{1,256}"

_CROCKFORD = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"
_PAIRS = [first + second for first in _CROCKFORD for second in _CROCKFORD]
_SHIFTS = range(120, -1, -10)


def new_id(prefix: str) -> str:
    """Make a ULID with 80 fresh random bits. Ids sort by time, and one never gives away the next."""
    return _spelled(prefix, time.time_ns() // 1_000_000 << 80 | int.from_bytes(os.urandom(10)))


def first_id_at(prefix: str, moment: datetime) -> str:
    """Return an id that sorts before every id made from this moment on."""
    return _spelled(prefix, max(0, int(moment.timestamp() * 1000)) << 80)


def _spelled(prefix: str, number: int) -> str:
    return f"{prefix}_{''.join([_PAIRS[number >> shift & 1023] for shift in _SHIFTS])}"


def reference(job_id: str, attempt: int) -> str:
    """Name an attempt, for providers that store a caller's reference. The name is not a secret or a credential."""
    return f"{job_id}-{attempt}"


def read_reference(text: str) -> tuple[str, int] | None:
    parts = re.fullmatch(rf"({JOB_ID_PATTERN})-([1-9][0-9]{{0,5}})", text)
    return (parts[1], int(parts[2])) if parts else None


def job_prefix(tenant: str, job_id: str) -> str:
    return f"assets/{tenant}/{job_id}/"


def inbox_prefix(provider: str, subject: str) -> str:
    """Return the folder for a provider job's large payloads, where erasure can find them.

    `subject` is the provider's id, or our job's id if the payload names none.
    """
    return f"inbox/{hashlib.sha256(f'{provider} {subject}'.encode()).hexdigest()}/"


def forward_key(provider: str, subject: str, digest: str) -> str:
    return f"{inbox_prefix(provider, subject)}forward-{digest}"
