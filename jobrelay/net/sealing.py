"""Encrypts what the topics must carry and may not show: a job's callback URL, and a webhook to forward."""

import hmac
import os
from base64 import b64decode, b64encode

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from jobrelay.net.tokens import derived_key, receiver_key
from jobrelay.settings import Settings

NONCE_BYTES = 12


def _cipher(secret_key: str, job_id: str) -> AESGCM:
    """Each job has its own key, so a sealed URL cannot be moved to another job."""
    return AESGCM(derived_key(secret_key, f"callback URL of {job_id}"))


def _seal(cipher: AESGCM, content: bytes) -> str:
    nonce = os.urandom(NONCE_BYTES)
    return b64encode(nonce + cipher.encrypt(nonce, content, None)).decode()


def _unseal(cipher: AESGCM, sealed: str) -> bytes | None:
    try:
        data = b64decode(sealed)
        return cipher.decrypt(data[:NONCE_BYTES], data[NONCE_BYTES:], None)
    except (InvalidTag, ValueError):
        return None


def seal(secret_key: str, job_id: str, url: str) -> str:
    return _seal(_cipher(secret_key, job_id), url.encode())


def unseal(secret_key: str, job_id: str, sealed: str) -> str | None:
    """Return None unless it was sealed for this job, under this `secret_key`."""
    url = _unseal(_cipher(secret_key, job_id), sealed)
    return None if url is None else url.decode()


class Webhook(msgspec.Struct, frozen=True):
    query: str
    headers: dict[str, str]  # The names are in small letters.
    body: bytes


class WebhookSealer:
    def __init__(self, settings: Settings) -> None:
        self._cipher = AESGCM(hmac.digest(receiver_key(settings), b"sealed webhooks", "sha256"))
        self._digest_key = hmac.digest(receiver_key(settings), b"digests of webhooks", "sha256")

    def digest(self, webhook: Webhook) -> str:
        """A provider's retry has the same one. It is keyed, so that it cannot confirm a guess of the query."""
        return hmac.digest(self._digest_key, b"%b %b" % (webhook.query.encode(), webhook.body), "sha256")[:16].hex()

    def seal(self, webhook: Webhook) -> str:
        return _seal(self._cipher, msgspec.msgpack.encode(webhook))

    def unseal(self, sealed: str) -> Webhook | None:
        content = _unseal(self._cipher, sealed)
        return None if content is None else msgspec.msgpack.decode(content, type=Webhook)
