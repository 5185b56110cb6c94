"""Sessions of the console. As with keys, only hashes are kept."""

from jobrelay.ledger.database import Database
from jobrelay.ledger.keys import live_key, secret_hash
from jobrelay.schemas.views import ApiKey


async def start(database: Database, token: str, key_id: str, link: str | None, seconds: int) -> bool:
    """False if the key is revoked or expired, or the link has been used."""
    values = {"token_sha256": secret_hash(token), "link_sha256": link and secret_hash(link)}
    return bool(await database.rows("start_console_session", key_id=key_id, seconds=seconds, **values))


async def key_of(database: Database, token: str) -> ApiKey | None:
    return await live_key(database, "console_session_key", token_sha256=secret_hash(token))


async def end(database: Database, token: str) -> None:
    await database.rows("end_console_session", token_sha256=secret_hash(token))
