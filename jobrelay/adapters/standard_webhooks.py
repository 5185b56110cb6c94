"""The Standard Webhooks signature: HMAC-SHA256 over `id.timestamp.body`."""

import binascii
import hmac
from collections.abc import Mapping, Sequence

from jobrelay.schemas.errors import Refusal

_HEADERS = (b"webhook-id", b"webhook-timestamp", b"webhook-signature")


def signing_key(secret: str) -> bytes:
    """Raises `ValueError` for anything but `whsec_` and base64."""
    key = binascii.a2b_base64(secret.removeprefix("whsec_"), strict_mode=True)
    if not secret.startswith("whsec_") or not key:
        raise ValueError("not a signing secret")
    return key


def sign(key: bytes, message_id: bytes, timestamp: bytes, body: bytes) -> bytes:
    digest = hmac.digest(key, b"%b.%b.%b" % (message_id, timestamp, body), "sha256")
    return b"v1," + binascii.b2a_base64(digest, newline=False)


def check_headers(headers: Mapping[bytes, bytes], now: float, age_seconds_max: float) -> None:
    for name in _HEADERS:
        if not headers.get(name):
            raise Refusal(401, "signature_missing", f"The {name.decode()} header is missing.")
    timestamp = headers[b"webhook-timestamp"]
    if not timestamp.isdigit() or len(timestamp) > 12:
        raise Refusal(401, "timestamp_invalid", "The webhook-timestamp header is not a number of seconds.")
    age = now - int(timestamp)
    if abs(age) > age_seconds_max:
        raise Refusal(
            401,
            "timestamp_out_of_range",
            f"The webhook-timestamp is {abs(age):.0f} seconds {'old' if age > 0 else 'ahead'}, "
            f"over limits.signature_age_seconds_max ({age_seconds_max:g}).",
        )


def is_signed(keys: Sequence[bytes], headers: Mapping[bytes, bytes], body: bytes) -> bool:
    """Whether any signature matches any key. Call `check_headers` first."""
    offered = headers[b"webhook-signature"].split()
    for key in keys:
        expected = sign(key, headers[b"webhook-id"], headers[b"webhook-timestamp"], body)
        if any(hmac.compare_digest(expected, signature) for signature in offered):
            return True
    return False
