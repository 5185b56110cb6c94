"""The one partial output that is kept of a running job."""

import math

from jobrelay.ledger.database import Database

CONTENT_BYTES_MAX = 1024 * 1024


async def latest(database: Database, job_id: str) -> tuple[bytes | None, float]:
    """The kept output, and its age in seconds."""
    rows = await database.rows("live_output", job_id=job_id)
    return rows[0] if rows else (None, math.inf)


async def keep(database: Database, job_id: str, output_chars: int, content: bytes) -> None:
    if len(content) <= CONTENT_BYTES_MAX:
        await database.rows("keep_live_output", job_id=job_id, output_chars=output_chars, content=content)


async def drop_ended(database: Database) -> None:
    await database.rows("drop_ended_live_outputs")
