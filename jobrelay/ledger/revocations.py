"""The ledger's list of revocations. The statement that revokes something also adds it here."""

import msgspec

from jobrelay.ledger.batch import as_json
from jobrelay.ledger.database import Database
from jobrelay.schemas.revocations import Revocation


async def unsent(database: Database, limit: int) -> tuple[str, list[Revocation]]:
    """The name of the running server, and the oldest revocations that Kafka may lack."""
    ((server, text),) = await database.rows("unsent_revocations", limit=limit)
    return server, msgspec.json.decode(text, type=list[Revocation])


async def mark_sent(database: Database, revocations: list[Revocation]) -> None:
    await database.rows("mark_revocations_sent", revocations=as_json(revocations))


async def follow_topic(database: Database, topic_id: str) -> int:
    """Mark as unsent whatever this topic may lack, and return the offset from which the ledger may lack something."""
    await database.rows("collect_revocations")
    await database.rows("follow_revocations_topic", topic_id=topic_id)
    return int((await database.rows("revocations_offset"))[0][0])


async def learn(database: Database, revocations: list[Revocation], topic_id: str, start: int, end: int) -> bool:
    """Add the revocations that were read between two offsets, and return whether any was new."""
    span = {"topic_id": topic_id, "start": start, "end": end}
    return bool(await database.rows("learn_revocations", revocations=as_json(revocations), **span))


async def enforce(database: Database) -> None:
    await database.rows("enforce_revocations")
