"""The Standard Webhooks signature: HMAC-SHA256 over `id.timestamp.body`."""

import binascii
import hmac
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence

from jobrelay.adapters.signatures import Keys, fresh_timestamp, required
from jobrelay.schemas.errors import SettingsError
from jobrelay.settings import Settings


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
    for name in ("webhook-id", "webhook-timestamp", "webhook-signature"):
        required(headers, name)
    fresh_timestamp(headers, "webhook-timestamp", now, age_seconds_max)


def is_signed(keys: Sequence[bytes], headers: Mapping[bytes, bytes], body: bytes) -> bool:
    """Whether any signature matches any key. Call `check_headers` first."""
    offered = headers[b"webhook-signature"].split()
    for key in keys:
        expected = sign(key, headers[b"webhook-id"], headers[b"webhook-timestamp"], body)
        if any(hmac.compare_digest(expected, signature) for signature in offered):
            return True
    return False


class Verifier:
    """Checks an account's webhooks against its `webhook_secret`, or else against the secret that `fetch` brings."""

    def __init__(
        self, name: str, settings: Settings, fetch: Callable[[], Awaitable[list[bytes]]] | None = None
    ) -> None:
        try:
            given = [signing_key(secret.get_secret_value()) for secret in settings.providers[name].webhook_secret]
        except ValueError:
            raise SettingsError(f"providers.{name}.webhook_secret must be whsec_ and then base64.") from None
        self.keys = Keys(f"the webhook_secret of {name}", given, fetch)
        self._age_seconds_max = settings.limits.signature_age_seconds_max

    async def verify(self, headers: Mapping[bytes, bytes], body: bytes) -> None:
        check_headers(headers, time.time(), self._age_seconds_max)
        await self.keys.check(lambda keys: is_signed(keys, headers, body))
