"""Checks a provider's webhooks by the Standard Webhooks scheme."""

import time
from collections.abc import Awaitable, Callable, Mapping

from jobrelay.adapters.signatures import Keys, fresh_timestamp, required
from jobrelay.schemas.errors import SettingsError
from jobrelay.schemas.signing import HEADERS, is_signed, signing_key
from jobrelay.settings import Settings


def check_headers(headers: Mapping[bytes, bytes], now: float, age_seconds_max: float) -> None:
    for name in HEADERS:
        required(headers, name)
    fresh_timestamp(headers, "webhook-timestamp", now, age_seconds_max)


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
