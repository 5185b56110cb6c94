"""The signature schemes that settings can choose from."""

import hmac
import re
import time
from collections.abc import Mapping, Sequence

from jobrelay.adapters import signatures, standard_webhooks
from jobrelay.adapters.base import Adapter
from jobrelay.settings import Settings
from jobrelay.settings.http_provider import WebhookSettings

# A header holds several signatures while a key is rotated. Each costs a hash of the body, so they are limited.
SIGNATURES_MAX = 4


class HttpProviderVerifier:
    def __init__(self, adapter: Adapter, settings: Settings, webhook: WebhookSettings) -> None:
        self._webhook = webhook
        self._age_seconds_max = settings.limits.signature_age_seconds_max
        self._standard = standard_webhooks.Verifier(adapter.name, settings) if webhook.scheme == "standard" else None
        if webhook.scheme == "ed25519" and webhook.keys_url:
            self.keys = signatures.published_keys(adapter.client, webhook.keys_url)
        else:
            secrets = [secret.get_secret_value().encode() for secret in adapter.account.webhook_secret]
            self.keys = signatures.Keys(f"the webhook_secret of {adapter.name}", secrets)

    async def verify(self, headers: Mapping[bytes, bytes], body: bytes) -> None:
        if self._standard:
            return await self._standard.verify(headers, body)
        webhook, timestamp = self._webhook, b""
        entries = re.split(
            rb"[ ,]+(?=%b)" % re.escape(webhook.prefix.encode()), signatures.required(headers, webhook.header or "")
        )
        offered = [
            signatures.signature_bytes(it.removeprefix(webhook.prefix.encode()), webhook.encoding)
            for it in entries[:SIGNATURES_MAX]
        ]
        if webhook.timestamp_header:
            timestamp = signatures.fresh_timestamp(
                headers, webhook.timestamp_header, time.time(), self._age_seconds_max
            )
        message_id = signatures.required(headers, webhook.id_header) if webhook.id_header else b""
        message = signatures.message_by_template(webhook.message, message_id, timestamp, body)
        is_signed = _is_signed_hmac if webhook.scheme == "hmac" else signatures.is_signed_ed25519
        return await self.keys.check(lambda keys: any(is_signed(keys, signature, message) for signature in offered))


def _is_signed_hmac(keys: Sequence[bytes], signature: bytes, message: bytes) -> bool:
    return any(hmac.compare_digest(hmac.digest(key, message, "sha256"), signature) for key in keys)
