"""Decides when two requests are the same job.

The key finds the job, and the hash tells a repeat of its request from a different request under the same key. Both are
stored, so a release must never change how they are computed.
"""

import hashlib
import re
from datetime import datetime

import msgspec

from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.names import new_id
from jobrelay.schemas.observation import Adoption, Observation
from jobrelay.schemas.records import JobRow, KeyKind
from jobrelay.schemas.requests import JobRequest
from jobrelay.schemas.text import parse_exactly

DEFAULT_ACTION = "default"
UNKNOWN_MODEL = "unknown"

_CALLER_KEY = re.compile(r"(?! )[ -~]{1,255}(?<! )")
_sorted_json = msgspec.json.Encoder(order="sorted").encode


def check_caller_key(key: str) -> str:
    if not _CALLER_KEY.fullmatch(key):
        raise Refusal(400, "invalid_key", "A key is 1 to 255 printable ASCII characters, with no space at either end.")
    return key


def request_key(request: JobRequest, header: str | None) -> tuple[KeyKind, str]:
    if request.source:
        # The parts are escaped, so that two different sources can never produce the same key.
        parts = (request.source.id, request.action or DEFAULT_ACTION, str(request.source.version))
        return "source", ":".join(part.replace("%", "%25").replace(":", "%3A") for part in parts)
    if header is not None:
        return "caller", check_caller_key(header)
    if request.provider_job_id:
        return "adopted", f"{request.provider}:{request.provider_job_id}"
    raise Refusal(400, "key_missing", "Send an Idempotency-Key header or a `source`, so that a retry cannot pay twice.")


def request_hash(request: JobRequest) -> str:
    """Hash the request as the caller gave it, ignoring its spacing, escapes and order of keys."""
    try:
        return hashlib.sha256(_sorted_json(parse_exactly(msgspec.json.encode(request)))).hexdigest()
    except msgspec.ValidationError:
        raise Refusal(400, "invalid_request", "A whole number has thousands of digits. Send it as text.") from None
    except RecursionError:
        raise Refusal(400, "json_too_deep", "The JSON nests deeper than limits.json_depth_max can allow.") from None


def same_json(one: bytes | str, other: bytes | str) -> bool:
    """Compare two documents by value, because a provider may rewrite 1.0 as 1."""
    try:
        return bool(msgspec.json.decode(one) == msgspec.json.decode(other))
    except (msgspec.DecodeError, RecursionError):
        return False


def adopted_row(tenant: str, provider: str, seen: Observation, adoption: Adoption, now: datetime) -> JobRow:
    request = JobRequest(provider=provider, provider_job_id=seen.provider_job_id)
    key_kind, key = request_key(request, None)
    return JobRow(
        job_id=new_id("job"),
        tenant=adoption.tenant or tenant,
        user=adoption.user,
        metadata=adoption.metadata or "{}",
        key_kind=key_kind,
        request_key=key,
        request_hash=request_hash(request),
        provider=provider,
        model=seen.model or adoption.model or UNKNOWN_MODEL,
        created_at=now,
    )
