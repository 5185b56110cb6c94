"""What signature schemes share: headers, a fresh timestamp, the signed message, and keys that may be fetched."""

import asyncio
import base64
import hashlib
import math
import re
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress

import msgspec

from jobrelay.net.hosts import HostRules
from jobrelay.net.http import CallFailed, GuardedClient
from jobrelay.schemas.errors import Refusal, Unavailable

# A bad signature may mean a rotated key. Refetches are spaced, so that forged webhooks cannot use up our rate limit.
REFETCH_SECONDS = 60
RETRY_SECONDS = 2
KEY_SET_BYTES_MAX = 1024 * 1024
KEY_SET_TIMEOUT_SECONDS = 5
KEY_SET_LASTS_SECONDS = 86_400


def required(headers: Mapping[bytes, bytes], name: str) -> bytes:
    if value := headers.get(name.lower().encode()):
        return value
    raise Refusal(401, "signature_missing", f"The {name} header is missing.")


def fresh_timestamp(headers: Mapping[bytes, bytes], name: str, now: float, age_seconds_max: float) -> bytes:
    timestamp = required(headers, name)
    if not timestamp.isdigit() or len(timestamp) > 12:
        raise Refusal(401, "timestamp_invalid", f"The {name} header is not a number of seconds.")
    age = now - int(timestamp)
    if abs(age) > age_seconds_max:
        raise Refusal(
            401,
            "timestamp_out_of_range",
            f"The {name} is {abs(age):.0f} seconds {'old' if age > 0 else 'ahead'}, "
            f"over limits.signature_age_seconds_max ({age_seconds_max:g}).",
        )
    return timestamp


def fal_message(request_id: bytes, user_id: bytes, timestamp: bytes, body: bytes) -> bytes:
    return b"\n".join([request_id, user_id, timestamp, hashlib.sha256(body).hexdigest().encode()])


def message_by_template(template: str, message_id: bytes, timestamp: bytes, body: bytes) -> bytes:
    parts = {b"{id}": message_id, b"{timestamp}": timestamp, b"{body}": body}
    return re.sub(rb"\{\w+\}", lambda it: parts[it[0]], template.encode())


def signature_bytes(text: bytes, encoding: str) -> bytes:
    """Decode a signature, or return no bytes if it is malformed. Base64 may be in either alphabet, padded or not."""
    try:
        return bytes.fromhex(text.decode()) if encoding == "hex" else base64.urlsafe_b64decode(text + b"==")
    except ValueError:
        return b""


def is_signed_ed25519(keys: Sequence[bytes], signature: bytes, message: bytes) -> bool:
    from cryptography.exceptions import InvalidSignature
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

    for key in keys:
        with suppress(InvalidSignature):
            Ed25519PublicKey.from_public_bytes(key).verify(signature, message)
            return True
    return False


class Keys:
    """Signing keys, from the settings or fetched and cached. Cached keys stay valid while their server is down."""

    def __init__(
        self,
        what: str,
        given: Sequence[bytes] = (),
        fetch: Callable[[], Awaitable[list[bytes]]] | None = None,
        lasts_seconds: float = math.inf,
    ) -> None:
        self._what = what
        self._keys = given
        self._fetch = None if given else fetch
        self._lasts_seconds = lasts_seconds
        self._fetching = asyncio.Lock()
        self._fetch_again_at = 0.0
        self._fetched_at = time.monotonic()

    async def check(self, is_signed: Callable[[Sequence[bytes]], bool]) -> None:
        if time.monotonic() - self._fetched_at < self._lasts_seconds / 2 and is_signed(self._keys):
            return
        await self.refresh()
        if not is_signed(self._keys):
            raise Refusal(401, "signature_mismatch", f"The signature does not match {self._what}.")

    async def current(self) -> Sequence[bytes]:
        if not self._keys or time.monotonic() - self._fetched_at >= REFETCH_SECONDS:
            await self.refresh()
        return self._keys

    async def refresh(self) -> None:
        if self._fetch is None:
            return
        async with self._fetching:
            why = "the last try failed"
            if time.monotonic() >= self._fetch_again_at:
                try:
                    self._keys, self._fetched_at = await self._fetch(), time.monotonic()
                except (CallFailed, ValueError, msgspec.DecodeError) as error:
                    why = str(error)
                    if time.monotonic() - self._fetched_at >= self._lasts_seconds:
                        self._keys = ()
                self._fetch_again_at = time.monotonic() + (REFETCH_SECONDS if self._keys else RETRY_SECONDS)
            if not self._keys:
                raise Unavailable(f"The webhook cannot be checked, because {self._what} could not be fetched", why)


class _Key(msgspec.Struct):
    x: str = ""


class _KeySet(msgspec.Struct):
    keys: list[_Key]


def published_keys(make_client: Callable[[HostRules, float], GuardedClient], url: str) -> Keys:
    """The Ed25519 keys of a JSON Web Key Set."""
    client = make_client(HostRules.only_host_of(url), KEY_SET_TIMEOUT_SECONDS)

    async def fetch() -> list[bytes]:
        reply = await client.call("GET", url, {}, bytes_max=KEY_SET_BYTES_MAX)
        if reply.status != 200:
            raise CallFailed(f"the key server answered {reply.status}")
        listed = (
            signature_bytes(key.x.encode(), "base64") for key in msgspec.json.decode(reply.body, type=_KeySet).keys
        )
        if keys := [key for key in listed if len(key) == 32]:
            return keys
        raise CallFailed("the key server lists no Ed25519 key")

    return Keys("the provider's published keys", fetch=fetch, lasts_seconds=KEY_SET_LASTS_SECONDS)
