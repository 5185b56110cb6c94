"""API keys and callback secrets. Only a key's hash is kept; it has 256 random bits, so a fast hash is enough."""

import hashlib
import re
import secrets
from datetime import datetime

from jobrelay.ledger.database import Database, Row
from jobrelay.ledger.fit import require_current
from jobrelay.schemas.errors import JobrelayError
from jobrelay.schemas.names import NAME_PATTERN, new_id
from jobrelay.schemas.states import KeyRole
from jobrelay.schemas.views import ApiKey


def _sha256(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


async def create_key(database: Database, tenant: str, role: KeyRole) -> tuple[str, str]:
    """The new key's id, and the key, which cannot be read back."""
    if not re.fullmatch(NAME_PATTERN, tenant):
        raise JobrelayError(
            "A tenant's name is up to 63 letters, digits, `-` and `_`, and starts with a letter or digit."
        )
    key_id, key = new_id("key"), f"jr_{secrets.token_hex(32)}"
    async with database.transaction() as transaction:
        transaction.run("add_key", key_id=key_id, sha256=_sha256(key), tenant=tenant, role=role)
    return key_id, key


async def find_key(database: Database, key: str) -> ApiKey | None:
    return live_key_in(await database.rows("live_key", sha256=_sha256(key)))


async def find_key_by_id(database: Database, key_id: str) -> ApiKey | None:
    return live_key_in(await database.rows("live_key_by_id", key_id=key_id))


def live_key_in(rows: list[Row]) -> ApiKey | None:
    ((is_current, key_id, *rest),) = rows
    require_current(is_current)
    return ApiKey(key_id, *rest) if key_id else None


async def list_keys(database: Database) -> list[ApiKey]:
    return [ApiKey(*row) for row in await database.rows("list_keys")]


async def revoke_key(database: Database, key_id: str) -> bool:
    return bool(await database.rows("revoke_key", key_id=key_id))


async def callback_generation(database: Database, tenant: str) -> tuple[int, datetime | None]:
    """The generation of a tenant's callback secret, and when it began."""
    rows = await database.rows("callback_generation", tenant=tenant)
    return rows[0] if rows else (1, None)


async def rotate_callback_secret(database: Database, tenant: str, from_generation: int) -> None:
    await database.rows("rotate_callback_secret", tenant=tenant, generation=from_generation)
