"""Encrypts a job's callback URL for the topics, because such a URL often holds a token."""

import os
from base64 import b64decode, b64encode

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from jobrelay.net.tokens import derived_key

NONCE_BYTES = 12


def _cipher(secret_key: str, job_id: str) -> AESGCM:
    """Each job has its own key, so a sealed URL cannot be moved to another job."""
    return AESGCM(derived_key(secret_key, f"callback URL of {job_id}"))


def seal(secret_key: str, job_id: str, url: str) -> str:
    nonce = os.urandom(NONCE_BYTES)
    return b64encode(nonce + _cipher(secret_key, job_id).encrypt(nonce, url.encode(), None)).decode()


def unseal(secret_key: str, job_id: str, sealed: str) -> str | None:
    """Return None unless it was sealed for this job, under this `secret_key`."""
    try:
        data = b64decode(sealed)
        return _cipher(secret_key, job_id).decrypt(data[:NONCE_BYTES], data[NONCE_BYTES:], None).decode()
    except (InvalidTag, ValueError):
        return None
