"""Authenticates callers, and decides which tenants they may see."""

import asyncio
import time

from jobrelay.ledger import keys
from jobrelay.ledger.database import Database
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.views import ApiKey

# A revoked key works for at most this long.
REMEMBER_SECONDS = 1


class Authenticator:
    def __init__(self, database: Database) -> None:
        self._database = database
        # The cache holds tasks, so that concurrent requests with one key share one query.
        self._recent: dict[str, asyncio.Task[ApiKey | None]] = {}
        self._forget_at = 0.0

    async def caller(self, authorization: str | None) -> ApiKey:
        scheme, _, key = (authorization or "").partition(" ")
        if scheme.lower() != "bearer" or not key:
            raise Refusal(401, "key_required", "Send an API key as `Authorization: Bearer <key>`.")
        if time.monotonic() >= self._forget_at:
            self._recent, self._forget_at = {}, time.monotonic() + REMEMBER_SECONDS
        recent = self._recent
        lookup = recent.get(key)
        if lookup is None:
            lookup = recent[key] = asyncio.create_task(keys.find_key(self._database, key.strip()))
        caller = lookup.result() if lookup.done() else await asyncio.shield(lookup)
        if caller is None:
            recent.pop(key, None)
            raise Refusal(401, "key_invalid", "This API key is unknown or revoked.")
        return caller


def may_see(caller: ApiKey, tenant: str) -> bool:
    return caller.role != "tenant" or caller.tenant == tenant


def visible_tenant(caller: ApiKey, wanted: str | None) -> str | None:
    """Return the tenant that a list is limited to, or None for all tenants."""
    if wanted is not None and not may_see(caller, wanted):
        raise Refusal(403, "operator_required", "Only an operator's key sees other tenants.")
    return caller.tenant if caller.role == "tenant" else wanted


def require_operator(caller: ApiKey, what: str) -> None:
    if not caller.operator:
        raise Refusal(403, "operator_required", f"Only an operator's key can {what}.")


def require_writer(caller: ApiKey) -> None:
    if caller.role == "subscriber":
        raise Refusal(403, "key_read_only", "A subscriber's key only reads jobs and files.")
