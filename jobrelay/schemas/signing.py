"""The Standard Webhooks signature: HMAC-SHA256 over `id.timestamp.body`."""

import binascii
import hmac
from collections.abc import Mapping, Sequence
from functools import lru_cache

HEADERS = ("webhook-id", "webhook-timestamp", "webhook-signature")


def signing_key(secret: str) -> bytes:
    """Raises `ValueError` for anything but `whsec_` and base64."""
    key = binascii.a2b_base64(secret.removeprefix("whsec_"), strict_mode=True)
    if not secret.startswith("whsec_") or not key:
        raise ValueError("not a signing secret")
    return key


@lru_cache(maxsize=256)
def _keyed(key: bytes) -> hmac.HMAC:
    return hmac.new(key, digestmod="sha256")


def hmac_sha256(key: bytes, message: bytes) -> bytes:
    """This is faster than `hmac.digest`, which sets the key up each time and releases the GIL."""
    state = _keyed(key).copy()
    state.update(message)
    return state.digest()


def sign(key: bytes, message_id: bytes, timestamp: bytes, body: bytes) -> bytes:
    digest = hmac_sha256(key, b"%b.%b.%b" % (message_id, timestamp, body))
    return b"v1," + binascii.b2a_base64(digest, newline=False)


def is_signed(keys: Sequence[bytes], headers: Mapping[bytes, bytes], body: bytes) -> bool:
    """Whether any signature matches any key. All of `HEADERS` must be there, and the caller checks the time."""
    offered = headers[b"webhook-signature"].split()
    for key in keys:
        expected = sign(key, headers[b"webhook-id"], headers[b"webhook-timestamp"], body)
        if any(hmac.compare_digest(expected, signature) for signature in offered):
            return True
    return False
