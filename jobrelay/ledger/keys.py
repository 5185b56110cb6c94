"""API keys and callback secrets. Only a key's hash is kept; it has 256 random bits, so a fast hash is enough."""

import hashlib
import re
import secrets
from contextlib import suppress
from datetime import UTC, datetime

from jobrelay.ledger import actions
from jobrelay.ledger.database import Database
from jobrelay.ledger.fit import require_current
from jobrelay.schemas.actions import Action, by_command
from jobrelay.schemas.errors import JobrelayError, Unavailable
from jobrelay.schemas.names import NAME_PATTERN, new_id
from jobrelay.schemas.states import KeyRole
from jobrelay.schemas.views import ApiKey

NAME_CHARS_MAX = 64


def secret_hash(secret: str) -> bytes:
    return hashlib.sha256(secret.encode()).digest()


def _check_name(name: str | None) -> None:
    if name is not None and not (name.strip() and name.isprintable() and len(name) <= NAME_CHARS_MAX):
        raise JobrelayError(f"A key's name is 1 to {NAME_CHARS_MAX} printable characters.")


async def create_key(
    database: Database, tenant: str, role: KeyRole, name: str | None = None, expires_at: datetime | None = None
) -> tuple[str, str]:
    """The new key's id, and the key, which cannot be read back."""
    if not re.fullmatch(NAME_PATTERN, tenant):
        raise JobrelayError(
            "A tenant's name is up to 63 letters, digits, `-` and `_`, and starts with a letter or digit."
        )
    _check_name(name)
    if expires_at and expires_at <= datetime.now(UTC):
        raise JobrelayError("A key's expiry must be in the future.")
    key_id, key = new_id("key"), f"jr_{secrets.token_hex(32)}"
    fields = {"role": role, "name": name, "expires_at": expires_at}
    action = by_command("key.create", tenant, key_id, **fields)
    await actions.change(database, action, "add_key", key_id=key_id, sha256=secret_hash(key), tenant=tenant, **fields)
    return key_id, key


async def find_key(database: Database, key: str) -> ApiKey | None:
    return await live_key(database, "live_key", sha256=secret_hash(key))


async def find_key_by_id(database: Database, key_id: str) -> ApiKey | None:
    return await live_key(database, "live_key_by_id", key_id=key_id)


async def live_key(database: Database, statement: str, /, **values: object) -> ApiKey | None:
    """Find a key that is neither revoked nor expired. This counts as a use, which is written once a minute at most."""
    ((is_current, is_unnoted, key_id, *rest),) = await database.rows(statement, **values)
    require_current(is_current)
    if key_id is None:
        return None
    if is_unnoted:
        with suppress(Unavailable):  # A server that takes no write can still answer the caller's reads.
            await database.rows("note_key_use", key_id=key_id)
    return ApiKey(key_id, *rest)


async def list_keys(database: Database) -> list[ApiKey]:
    return [ApiKey(*row) for row in await database.rows("list_keys", key_id=None)]


async def _stored_key(database: Database, key_id: str) -> ApiKey:
    for row in await database.rows("list_keys", key_id=key_id):
        return ApiKey(*row)
    raise JobrelayError("No key has this id. `jobrelay keys list` shows the ids, which start with key_.")


async def rename_key(database: Database, key_id: str, name: str) -> None:
    _check_name(name)
    key = await _stored_key(database, key_id)
    action = by_command("key.rename", key.tenant, key_id, was=key.name, name=name)
    await actions.change(database, action, "rename_key", key_id=key_id, name=name)


async def revoke_key(database: Database, key_id: str) -> None:
    key = await _stored_key(database, key_id)
    action = by_command("key.revoke", key.tenant, key_id, name=key.name)
    await actions.change(database, action, "revoke_key", key_id=key_id)


async def callback_generation(database: Database, tenant: str) -> tuple[int, datetime | None]:
    """The generation of a tenant's callback secret, and when it began."""
    rows = await database.rows("callback_generation", tenant=tenant)
    return rows[0] if rows else (1, None)


async def rotate_callback_secret(database: Database, tenant: str, from_generation: int, action: Action) -> None:
    await actions.change(database, action, "rotate_callback_secret", tenant=tenant, generation=from_generation)
