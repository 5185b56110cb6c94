"""Whether the ledger on this server is known to fit the log.

The publisher's row names the running server on which that was last checked, and every transaction that changes a job
compares the name with its own server's, in its first round trip. After a restart, a failover or a restore they differ,
so nothing is accepted, sent or ended until the publisher has checked again.
"""

import msgspec
from msgspec import Struct

from jobrelay.ledger.database import Database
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


async def standing(database: Database) -> Standing:
    ((server, *flags, offsets),) = await database.rows("ledger_standing")
    is_checked, is_new, was_replaced, is_recovering, by_itself = map(bool, flags)
    log_offsets = msgspec.json.decode(offsets or "{}", type=Offsets)
    return Standing(server, is_checked, is_new, was_replaced, is_recovering, is_recovering and by_itself, log_offsets)


async def is_current(database: Database) -> bool:
    """False while the ledger may lack jobs and revocations that the log has."""
    return await database.rows("is_current") == [(True,)]


def require_current(is_current: bool) -> None:
    """Whether a key or a link is valid cannot be told from a ledger that may lack its revocation."""
    if not is_current:
        raise Unavailable("The ledger is being recovered, and cannot check a key or a link yet")


async def mark_checked(database: Database, server: str) -> None:
    await database.rows("mark_checked", server=server)


async def save_log_offsets(database: Database, offsets: Offsets) -> None:
    await database.rows("save_log_offsets", offsets=msgspec.json.encode(offsets).decode())
