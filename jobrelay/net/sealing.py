"""Encrypts what the topics must carry and may not show: a job's callback URL, and a webhook to forward."""

import hmac
import os
from base64 import b64decode, b64encode
from collections.abc import Iterable
from contextlib import suppress

import msgspec
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from jobrelay.net.tokens import derived_keys, receiver_keys
from jobrelay.settings import Settings

NONCE_BYTES = 12


def _url_keys(secret_keys: Iterable[str], job_id: str) -> list[bytes]:
    """Each job has its own keys, so a sealed URL cannot be moved to another job."""
    return derived_keys(secret_keys, f"callback URL of {job_id}")


def _seal(keys: list[bytes], content: bytes) -> str:
    nonce = os.urandom(NONCE_BYTES)
    return b64encode(nonce + AESGCM(keys[0]).encrypt(nonce, content, None)).decode()


def _unseal(keys: list[bytes], sealed: str) -> bytes | None:
    for key in keys:
        with suppress(InvalidTag, ValueError):
            data = b64decode(sealed)
            return AESGCM(key).decrypt(data[:NONCE_BYTES], data[NONCE_BYTES:], None)
    return None


def seal(secret_key: str, job_id: str, url: str) -> str:
    return _seal(_url_keys([secret_key], job_id), url.encode())


def unseal(settings: Settings, job_id: str, sealed: str) -> str | None:
    """Return None unless it was sealed for this job, under one of the secret keys."""
    url = _unseal(_url_keys(settings.secret_keys, job_id), sealed)
    return None if url is None else url.decode()


class Webhook(msgspec.Struct, frozen=True):
    query: str
    headers: dict[str, str]  # The names are in small letters.
    body: bytes


class WebhookSealer:
    def __init__(self, settings: Settings) -> None:
        self._keys = derived_keys(receiver_keys(settings), "sealed webhooks")
        self._digest_key = derived_keys(receiver_keys(settings), "digests of webhooks")[0]

    def digest(self, webhook: Webhook) -> str:
        """A provider's retry has the same one. It is keyed, so that it cannot confirm a guess of the query."""
        return hmac.digest(self._digest_key, b"%b %b" % (webhook.query.encode(), webhook.body), "sha256")[:16].hex()

    def seal(self, webhook: Webhook) -> str:
        return _seal(self._keys, msgspec.msgpack.encode(webhook))

    def unseal(self, sealed: str) -> Webhook | None:
        content = _unseal(self._keys, sealed)
        return None if content is None else msgspec.msgpack.decode(content, type=Webhook)
