"""Authenticates callers, and decides which tenants and jobs they may see."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import suppress
from typing import TypeVar

from jobrelay.ledger import keys
from jobrelay.ledger.database import Database
from jobrelay.schemas.errors import Refusal, Unavailable
from jobrelay.schemas.records import JobRow
from jobrelay.schemas.requests import TokenRequest
from jobrelay.schemas.views import ApiKey

# A key works for at most this long after its revocation or its expiry.
REMEMBER_SECONDS = 1

Item = TypeVar("Item")
Lookup = asyncio.Task[ApiKey | None]


class ConsoleCaller(ApiKey):
    """Someone who has logged in to the console with this key."""


class TokenCaller(ApiKey, kw_only=True):
    """The holder of a token: the key that made it, narrowed to its own tenant and to `grant`."""

    token_id: str
    token_expires_at: int
    grant: TokenRequest


def _invalid() -> Refusal:
    return Refusal(401, "key_invalid", "This API key is unknown, revoked or expired.")


def _expired() -> Refusal:
    return Refusal(401, "token_expired", "This token has expired. Ask your backend for a new one.")


def require_unexpired(expires_at: int) -> None:
    if time.time() >= expires_at:
        raise _expired()


class Authenticator:
    def __init__(self, database: Database) -> None:
        self._database = database
        # The caches hold tasks, so that concurrent requests with one key share one query.
        self._by_key: dict[str, Lookup] = {}
        self._by_id: dict[str, Lookup] = {}
        self._forget_at = 0.0
        # For each key's id: the task that watches it, and the waits that its revocation would end.
        self._watched: dict[str, tuple[asyncio.Task[None], set[asyncio.Timeout]]] = {}

    async def caller(self, authorization: str | None) -> ApiKey:
        scheme, _, key = (authorization or "").partition(" ")
        if scheme.lower() != "bearer" or not key:
            raise Refusal(401, "key_required", "Send an API key as `Authorization: Bearer <key>`.")
        self._forget_if_due()
        by_key, by_id = self._by_key, self._by_id
        lookup = by_key.get(key)
        if lookup is None:
            lookup = by_key[key] = asyncio.create_task(keys.find_key(self._database, key.strip()))
        caller = lookup.result() if lookup.done() else await asyncio.shield(lookup)
        if caller is None:
            by_key.pop(key, None)
            raise _invalid()
        by_id.setdefault(caller.key_id, lookup)
        return caller

    async def check(self, key_id: str) -> ApiKey:
        """Return the key, or raise if it is revoked or expired."""
        self._forget_if_due()
        lookup = self._by_id.get(key_id)
        if lookup is None:
            lookup = self._by_id[key_id] = asyncio.create_task(keys.find_key_by_id(self._database, key_id))
        key = lookup.result() if lookup.done() else await asyncio.shield(lookup)
        if key is None:
            raise _invalid()
        return key

    async def while_valid(self, key_id: str, work: Awaitable[Item]) -> Item:
        """Wait for `work`. If the key ends meanwhile, cancel it or withhold its result, and raise."""
        if key_id not in self._watched:
            self._watched[key_id] = asyncio.create_task(self._watch(key_id)), set()
        waits, wait = self._watched[key_id][1], asyncio.timeout(None)
        try:
            async with wait:
                waits.add(wait)
                result = await work
        except TimeoutError as error:
            raise _invalid() if wait.expired() else error from None
        finally:
            waits.discard(wait)
        await self.check(key_id)
        return result

    async def while_allowed(self, caller: ApiKey, work: Awaitable[Item]) -> Item:
        """Like `while_valid`, and for a token only until it expires."""
        if not isinstance(caller, TokenCaller):
            return await self.while_valid(caller.key_id, work)
        try:
            async with asyncio.timeout(caller.token_expires_at - time.time()) as lifetime:
                result = await self.while_valid(caller.key_id, work)
        except TimeoutError as error:
            raise _expired() if lifetime.expired() else error from None
        require_unexpired(caller.token_expires_at)
        return result

    async def each_while_allowed(self, caller: ApiKey, items: AsyncIterator[Item]) -> AsyncIterator[Item]:
        with suppress(StopAsyncIteration):
            while True:
                yield await self.while_allowed(caller, anext(items))

    async def _watch(self, key_id: str) -> None:
        """One task serves all of a key's waits, so thousands of them cost one query a second."""
        waits = self._watched[key_id][1]
        await asyncio.sleep(REMEMBER_SECONDS)
        while waits:
            try:
                await self.check(key_id)
            except Unavailable:
                pass  # A wait that ends checks the key itself, so nothing is delivered unchecked.
            except Refusal:
                while waits:
                    waits.pop().reschedule(0)
            await asyncio.sleep(REMEMBER_SECONDS)
        del self._watched[key_id]

    def _forget_if_due(self) -> None:
        if time.monotonic() >= self._forget_at:
            self._by_key, self._by_id, self._forget_at = {}, {}, time.monotonic() + REMEMBER_SECONDS


def may_see(caller: ApiKey, tenant: str) -> bool:
    return caller.role != "tenant" or caller.tenant == tenant


def may_see_job(caller: ApiKey, job: JobRow) -> bool:
    if not may_see(caller, job.tenant):
        return False
    if not isinstance(caller, TokenCaller):
        return True
    grant = caller.grant
    if grant.upload or job.shadow_of:
        return False
    if grant.job_ids:
        return job.job_id in grant.job_ids
    return job.group == grant.group if grant.group else job.user == grant.user


def not_for_tokens(what: str) -> Refusal:
    return Refusal(403, "token_not_allowed", f"This token cannot {what}.")


def require_tenant(caller: ApiKey, tenant: str) -> None:
    if not may_see(caller, tenant):
        raise Refusal(403, "operator_required", "Only an operator's key sees other tenants.")


def visible_tenant(caller: ApiKey, wanted: str | None) -> str | None:
    """Return the tenant that a list is limited to, or None for all tenants."""
    if wanted is not None:
        require_tenant(caller, wanted)
    return caller.tenant if caller.role == "tenant" else wanted


def require_operator(caller: ApiKey, what: str) -> None:
    if not caller.operator:
        raise Refusal(403, "operator_required", f"Only an operator's key can {what}.")


def require_adopter(caller: ApiKey, adopt_into: str | None) -> None:
    """Tenants may share an account, so an id alone must not open another tenant's result."""
    if not caller.operator and caller.tenant != adopt_into:
        raise Refusal(403, "adoption_not_allowed", "Only an operator or the adopt_into tenant adopts by id.")


def require_writer(caller: ApiKey) -> None:
    if caller.role == "subscriber":
        raise Refusal(403, "key_read_only", "A subscriber's key only reads jobs and files.")
