"""Short-lived tokens for browsers. A token is its signed claims, so making one writes nothing."""

import asyncio
import secrets
import time
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Iterable
from datetime import UTC, datetime

import msgspec

from jobrelay.ledger.ledger import no_such_job
from jobrelay.net.tokens import Signer, derived_keys
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.requests import TokenRequest
from jobrelay.schemas.views import ApiKey, Token
from jobrelay.service.access import Authenticator, TokenCaller, require_unexpired
from jobrelay.service.jobs import Jobs

PREFIX = "jrt_"


class _Claims(msgspec.Struct, array_like=True):
    key_id: str
    token_id: str
    expires_at: int
    grant: TokenRequest


def bearer_token(authorization: str | None) -> str | None:
    scheme, _, credential = (authorization or "").partition(" ")
    return credential if credential.startswith(PREFIX) and scheme.lower() == "bearer" else None


class Tokens:
    def __init__(self, secret_keys: Iterable[str], authenticator: Authenticator, jobs: Jobs) -> None:
        self._signer = Signer(derived_keys(secret_keys, "browser tokens"))
        self._authenticator = authenticator
        self._jobs = jobs

    async def create(self, caller: ApiKey, grant: TokenRequest) -> Token:
        """A token acts in its key's own tenant, even if the key is an operator's."""
        for job in await asyncio.gather(*(self._jobs.get(caller, job_id) for job_id in grant.job_ids or ())):
            if job.row.tenant != caller.tenant:
                raise no_such_job(job.row.job_id)
        expires_at = int(time.time()) + 1 + grant.expires_in_seconds
        if caller.expires_at:
            expires_at = min(expires_at, int(caller.expires_at.timestamp()))
        claims = msgspec.json.encode(_Claims(caller.key_id, secrets.token_hex(16), expires_at, grant))
        token = self._signer.token(PREFIX + urlsafe_b64encode(claims).decode().rstrip("="))
        return Token(token, datetime.fromtimestamp(expires_at, UTC))

    async def caller(self, token: str) -> TokenCaller:
        if (text := self._signer.claim_of(token)) is None:
            raise Refusal(401, "token_invalid", "This token is mistyped, or was made by another installation.")
        claims = msgspec.json.decode(urlsafe_b64decode(text.removeprefix(PREFIX) + "=="), type=_Claims)
        require_unexpired(claims.expires_at)
        key = await self._authenticator.check(claims.key_id)
        return TokenCaller(
            key.key_id,
            key.tenant,
            "tenant",
            key.created_at,
            None,
            token_id=claims.token_id,
            token_expires_at=claims.expires_at,
            grant=claims.grant,
        )
