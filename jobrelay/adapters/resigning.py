"""Signs a provider's webhook again, so that it passes a check of its age however late it is forwarded.

Where the provider signs with a secret that we share, the new signature is the one that it would have made. Where it
signs with a private key, we sign with our own, which `key_set` publishes beside the provider's.
"""

import hmac
import time
from base64 import b64encode, urlsafe_b64encode

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec.structs import replace

from jobrelay.adapters import signatures
from jobrelay.adapters.base import Adapter
from jobrelay.net.sealing import Webhook
from jobrelay.net.tokens import derived_keys, receiver_keys
from jobrelay.schemas import signing
from jobrelay.schemas.errors import Refusal
from jobrelay.settings import Settings
from jobrelay.settings.http_provider import HttpProviderSettings, WebhookSettings
from jobrelay.settings.providers import FalSettings


class Resigner:
    def __init__(self, settings: Settings, adapter: Adapter) -> None:
        self._adapter = adapter
        seeds = derived_keys(receiver_keys(settings), f"forwarded webhooks of {adapter.name}")
        self._own_keys = [Ed25519PrivateKey.from_private_bytes(seed) for seed in seeds]
        account = adapter.account
        self._scheme = account.webhook if isinstance(account, HttpProviderSettings) else None
        keys_url = account.keys_url if isinstance(account, FalSettings) else self._scheme and self._scheme.keys_url
        self._published = signatures.published_keys(adapter.client, keys_url) if keys_url else None

    async def for_try(self, webhook: Webhook, tries: int) -> Webhook:
        """Our own key signs only every second try.

        A handler that checks the age refuses a late original, and one that lacks our key refuses all but the original.
        """
        if self._published and tries % 2 == 0:
            return webhook
        return replace(webhook, headers=webhook.headers | await self._new_headers(webhook, str(int(time.time()))))

    async def _new_headers(self, webhook: Webhook, now: str) -> dict[str, str]:
        headers, body, scheme = webhook.headers, webhook.body, self._scheme
        if isinstance(self._adapter.account, FalSettings):
            request_id, user_id = (headers.get(f"x-fal-webhook-{it}-id", "").encode() for it in ("request", "user"))
            message = signatures.fal_message(request_id, user_id, now.encode(), body)
            return {"x-fal-webhook-timestamp": now, "x-fal-webhook-signature": self._own_keys[0].sign(message).hex()}
        if scheme and scheme.scheme != "standard":
            return self._as_configured(scheme, webhook, now)
        if "webhook-id" in headers and (keys := await self._adapter.signing_keys()):
            signed = (signing.sign(key, headers["webhook-id"].encode(), now.encode(), body) for key in keys)
            return {"webhook-timestamp": now, "webhook-signature": b" ".join(signed).decode()}
        return {}

    def _as_configured(self, scheme: WebhookSettings, webhook: Webhook, now: str) -> dict[str, str]:
        if not (scheme.header and scheme.timestamp_header):
            return {}
        message_id = webhook.headers.get((scheme.id_header or "").lower(), "")
        message = signatures.message_by_template(scheme.message, message_id.encode(), now.encode(), webhook.body)
        if scheme.scheme == "hmac":
            secret = self._adapter.account.webhook_secret[0].get_secret_value()
            signature = hmac.digest(secret.encode(), message, "sha256")
        else:
            signature = self._own_keys[0].sign(message)
        text = signature.hex() if scheme.encoding == "hex" else b64encode(signature).decode()
        return {scheme.timestamp_header.lower(): now, scheme.header.lower(): scheme.prefix + text}

    async def key_set(self) -> dict[str, list[dict[str, str]]]:
        """A JSON Web Key Set that an old handler can use in place of the provider's."""
        if self._published is None:
            raise Refusal(404, "not_found", f"{self._adapter.title} publishes no signing keys.")
        keys = [*await self._published.current(), *(it.public_key().public_bytes_raw() for it in self._own_keys)]
        return {
            "keys": [{"kty": "OKP", "crv": "Ed25519", "x": urlsafe_b64encode(it).decode().rstrip("=")} for it in keys]
        }
