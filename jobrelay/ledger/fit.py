"""Whether the ledger on this server is known to fit the log.

The publisher's row names the running server on which that was last checked, and every transaction that changes a job
compares the name with its own server's, in its first round trip. After a restart, a failover or a restore they differ,
so nothing is accepted, sent or ended until the publisher has checked again.
"""

from collections.abc import Collection, Mapping
from datetime import datetime

import msgspec
from msgspec import Struct

from jobrelay.ledger.database import Database, Transaction
from jobrelay.schemas.errors import Unavailable

# For each of our topics, each partition's next offset.
Offsets = dict[str, dict[int, int]]


class Standing(Struct, frozen=True):
    server: str
    is_checked: bool
    is_new: bool  # It has never been checked.
    was_replaced: bool  # It was promoted or restored, so it may have lost commits that the marker cannot tell of.
    is_recovering: bool
    is_recovering_by_itself: bool
    log_offsets: Offsets
    generation: str | None  # It names the processor's consumer group. None until Kafka has lost something.


async def standing(database: Database) -> Standing:
    ((server, *flags, offsets, generation),) = await database.rows("ledger_standing")
    is_checked, is_new, was_replaced, is_recovering, by_itself = map(bool, flags)
    log_offsets = msgspec.json.decode(offsets or "{}", type=Offsets)
    by_itself = is_recovering and by_itself
    return Standing(server, is_checked, is_new, was_replaced, is_recovering, by_itself, log_offsets, generation)


async def is_current(database: Database) -> bool:
    """False while the ledger may lack jobs and revocations that the log has."""
    return await database.rows("is_current") == [(True,)]


def require_current(is_current: bool) -> None:
    """Whether a key or a link is valid cannot be told from a ledger that may lack its revocation."""
    if not is_current:
        raise Unavailable("The ledger is being recovered, and cannot check a key or a link yet")


async def mark_checked(database: Database, server: str) -> None:
    await database.rows("mark_checked", server=server)


async def save_log_offsets(database: Database, offsets: Offsets, generation: str | None) -> None:
    await database.rows("save_log_offsets", offsets=msgspec.json.encode(offsets).decode(), generation=generation)


async def generation(database: Database) -> str | None:
    name: str | None = (await database.rows("generation"))[0][0]
    return name


async def topic_ids(database: Database) -> dict[str, str]:
    return dict(await database.rows("topic_ids"))


async def record_topics(database: Database | Transaction, ids: Mapping[str, str], lost: Collection[str]) -> None:
    """Record the ids of new topics. A known topic's id changes only together with the record of its loss."""
    await database.rows("record_topics", names=list(ids), ids=list(ids.values()), lost=list(lost))


async def lost_topics(database: Database) -> dict[str, datetime]:
    """Return when each topic's latest loss was recorded."""
    return dict(await database.rows("lost_topics"))
