"""How far each account's list has been searched for jobs whose webhooks were lost."""

from datetime import datetime, timedelta

from jobrelay.ledger.database import Database


async def claim(database: Database, provider: str, interval: timedelta) -> tuple[datetime, datetime] | None:
    """Return the position and the ledger's time, unless a search began less than `interval` ago."""
    rows = await database.rows("claim_list_position", provider=provider, interval=interval)
    return rows[0] if rows else None


async def move(database: Database, provider: str, until: datetime) -> None:
    await database.rows("move_list_position", provider=provider, until=until)
