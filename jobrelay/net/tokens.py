"""The tokens in our webhook and stream URLs. Each names a job, and needs no database to check."""

import hmac
import re
from collections.abc import Iterable

from jobrelay.schemas.names import JOB_ID_PATTERN, ULID_PATTERN
from jobrelay.schemas.signing import hmac_sha256
from jobrelay.settings import Settings

# The receiver answers and drops a webhook whose token names this job. `jobrelay doctor` uses it as a probe.
PROBE_JOB_ID = "job_" + "0" * 26

TOKEN_PATTERN = rf"({JOB_ID_PATTERN})\.([1-9][0-9]{{0,5}})\.[0-9a-f]{{32}}"
_WEBHOOKS = "webhook tokens"
_TOKEN = re.compile(TOKEN_PATTERN)
# The token of a webhook, a stream or a signed link.
_SECRET = rf"(_{ULID_PATTERN}\.[0-9]{{1,12}}\.)[0-9a-f]{{32}}"
_SECRET_IN_TEXT, _SECRET_IN_BYTES = re.compile(_SECRET), re.compile(_SECRET.encode())
_ISSUED = re.compile(r"(jr_)[0-9a-f]{64}|(whsec_)[A-Za-z0-9+/=]{16,}|(jrt_)[\w-]+\.[0-9a-f]{32}")


def derived_keys(keys: Iterable[str | bytes], purpose: str) -> list[bytes]:
    """Derive separate keys for each purpose, so that a signature made for one is not valid for another."""
    return [hmac.digest(key.encode() if isinstance(key, str) else key, purpose.encode(), "sha256") for key in keys]


def receiver_keys(settings: Settings) -> list[bytes]:
    """All that the receiver needs of the secret keys. These cannot sign a link or a callback."""
    if settings.receiver_key:
        return [bytes.fromhex(key) for key in settings.receiver_key.get_secret_value().split(",")]
    return derived_keys(settings.secret_keys, _WEBHOOKS)


class Signer:
    """Signs with its first key and accepts the signature of any, so that a rotation voids nothing."""

    def __init__(self, keys: list[bytes]) -> None:
        self._keys = keys

    def sign(self, claim: str) -> str:
        return self._signature(self._keys[0], claim)

    def has_signed(self, claim: str, signature: str) -> bool:
        return signature.isascii() and any(
            hmac.compare_digest(signature, self._signature(key, claim)) for key in self._keys
        )

    def token(self, claim: str) -> str:
        return f"{claim}.{self.sign(claim)}"

    def claim_of(self, token: str) -> str | None:
        """Return None unless `token` made it."""
        claim, _, signature = token.rpartition(".")
        return claim if claim.isascii() and self.has_signed(claim, signature) else None

    def _signature(self, key: bytes, claim: str) -> str:
        return hmac_sha256(key, claim.encode())[:16].hex()


class WebhookTokens:
    def __init__(self, *keys: str | bytes) -> None:
        """Takes secret keys, or the bytes of the receiver's keys."""
        self._signer = Signer([derived_keys([key], _WEBHOOKS)[0] if isinstance(key, str) else key for key in keys])

    def make(self, provider: str, job_id: str, attempt: int) -> str:
        return f"{job_id}.{attempt}.{self._signer.sign(f'{provider} {job_id} {attempt}')}"

    def read(self, provider: str, token: str) -> tuple[str, int] | None:
        """Return the job and attempt that a token names, or None unless we made it for this account."""
        parts = _TOKEN.fullmatch(token)
        if parts and self._signer.has_signed(f"{provider} {parts[1]} {parts[2]}", token.rpartition(".")[2]):
            return parts[1], int(parts[2])
        return None


class StreamTokens:
    """A stream token has the form of a webhook token, so the same pattern scrubs both.

    It names attempt 0, which no job has, so it is never accepted as a webhook token.
    """

    def __init__(self, *secret_keys: str) -> None:
        self._signer = Signer(derived_keys(secret_keys, "stream tokens"))

    def make(self, job_id: str, key_id: str | None = None) -> str:
        """A token that names an API key ends with that key."""
        claim = f"{job_id}.{key_id}" if key_id else job_id
        return f"{claim}.0.{self._signer.sign(claim)}"

    def read(self, token: str) -> tuple[str, str] | None:
        """Return the ids of the job and of the key, which may be empty, or None unless we made this token."""
        claim, _, signature = token.rpartition(".0.")
        job_id, _, key_id = claim.partition(".")
        return (job_id, key_id) if claim.isascii() and self._signer.has_signed(claim, signature) else None


def token_in(url: str | None) -> str | None:
    found = _TOKEN.search(url) if url else None
    return found[0] if found else None


def scrub(payload: bytes) -> bytes:
    """Remove the signature from each of our tokens that a provider echoes. The id in the token stays."""
    return _SECRET_IN_BYTES.sub(lambda token: token[1] + b"scrubbed", payload)


def scrub_text(text: str) -> str:
    return _SECRET_IN_TEXT.sub(lambda token: token[1] + "scrubbed", text)


def without_issued_secrets(text: str) -> str:
    """Mask the secrets that we issue, found by their patterns: keys, callback secrets and tokens."""
    return _ISSUED.sub(r"\1\2\3***", scrub_text(text))
