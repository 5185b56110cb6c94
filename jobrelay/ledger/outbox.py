"""The ledger's half of the exactly-once protocol: numbered batches, each sealed once."""

import hashlib

from msgspec import Struct

from jobrelay.ledger import waiting
from jobrelay.ledger.database import Database, Row
from jobrelay.ledger.waiting import Routing, decode_events
from jobrelay.schemas.events import Outgoing
from jobrelay.schemas.marker import Marker, Position, mismatch

BATCH_ROWS_MAX = 500
BATCH_BYTES = 4 * 1024 * 1024


class OutOfStep(Exception):
    """The lease is lost, or the marker is stale. Start again from a new producer and a fresh marker."""


class SealedBatch(Struct, frozen=True):
    marker: Marker
    events: list[Outgoing]
    is_full: bool


def _position(row: Row) -> Position:
    ledger_id, sealed, sealed_hash, retired, retired_hash = row[:5]
    return Position(Marker(ledger_id, sealed, sealed_hash), Marker(ledger_id, retired, retired_hash))


async def position(database: Database) -> Position:
    return _position((await database.rows("publisher_position"))[0])


async def hold_lease(database: Database, holder: str, new_name: str, seconds: float) -> str | None:
    """Renew the lease as `holder`, or take it as `new_name`. Returns the name under which we have it."""
    rows = await database.rows("hold_publisher_lease", holder=holder, new_name=new_name, seconds=float(seconds))
    return rows[0][0] if rows else None


async def set_halted(database: Database, reason: str | None) -> None:
    await database.rows("set_halted", reason=reason)


async def halted(database: Database) -> str | None:
    reason: str | None = (await database.rows("halted"))[0][0]
    return reason


async def sealed_events(database: Database, batch: int) -> list[Outgoing]:
    return [event for _, events in await database.rows("sealed_rows", batch=batch) for event in decode_events(events)]


async def next_batch(database: Database, holder: str, committed: Marker, routing: Routing) -> SealedBatch | None:
    """Retire up to Kafka's marker, and return the batch after it. The marker chooses, never a flag of ours."""
    async with database.transaction() as transaction:
        # Sealing comes before the check, to save a round trip. A failed check rolls it back.
        transaction.run("lock_publisher_position")
        found = await transaction.rows(
            "retire_and_seal", retired=committed.batch, rows_max=BATCH_ROWS_MAX, bytes_max=BATCH_BYTES
        )
        before, (lease_holder, has_waiting), has_more = _position(found[0]), found[0][5:7], False
        if lease_holder != holder or mismatch(committed, before, before):
            raise OutOfStep
        sealed = before.sealed
        if sealed.batch > committed.batch:
            rows = sorted(await transaction.rows("sealed_rows", batch=sealed.batch))
            # Kafka lacks this batch, and nobody else has held the lease since we read the marker. So it may change.
            rows, _ = waiting.divert(transaction, rows, routing.private_topic_of, routing.closed)
        else:
            rows = sorted(row[7:] for row in found if row[7] is not None)
            if has_waiting or routing.closed:
                rows, has_more = await waiting.exchange(transaction, rows, routing, committed.batch + 1)
            sealed = _chain(committed, rows) if rows else committed
        if Position(sealed, committed) != before:
            transaction.run(
                "move_publisher_position",
                sealed=sealed.batch,
                sealed_hash=sealed.hash,
                retired=committed.batch,
                retired_hash=committed.hash,
            )
    if sealed == committed:
        return None
    is_full = has_more or len(rows) == BATCH_ROWS_MAX or sum(len(events) for _, events in rows) >= BATCH_BYTES
    return SealedBatch(sealed, [event for _, events in rows for event in decode_events(events)], is_full)


def _chain(previous: Marker, rows: list[Row]) -> Marker:
    digest = hashlib.sha256(previous.hash.encode())
    for _, events in rows:
        digest.update(events)
    return Marker(previous.ledger_id, previous.batch + 1, digest.hexdigest())
