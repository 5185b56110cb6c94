"""The webhooks that wait for `forward_url`."""

from collections.abc import Iterable
from datetime import timedelta

from msgspec import Struct

from jobrelay.ledger.batch import as_json
from jobrelay.ledger.database import Database, Row, isolating_bad_data
from jobrelay.ledger.ledger import Ledger
from jobrelay.ledger.signals import task_topic
from jobrelay.schemas.names import forward_key
from jobrelay.schemas.observation import ProviderEvent
from jobrelay.schemas.states import is_end

FORWARD = "forward"
GIVE_UP_AFTER = timedelta(days=1)


class ForwardRow(Struct, frozen=True):
    provider: str
    subject: str
    digest: str
    is_final: bool  # False for a report of progress, which the job's end makes obsolete.
    sealed: str | None
    id: int = 0
    tries: int = 0


async def add(ledger: Ledger, events: Iterable[ProviderEvent]) -> None:
    """Queue the webhooks that these events carry. One that is waiting already is not queued twice."""
    rows = []
    for event in events:
        if forward := event.forward:
            state = event.observation.state if event.observation else None
            is_final = state is None or is_end(state)
            rows.append(ForwardRow(event.provider, forward.subject, forward.digest, is_final, forward.sealed))

    async def insert(some: list[ForwardRow]) -> list[Row]:
        return await ledger.database.rows("add_forwards", forwards=as_json(some))

    if rows:
        await isolating_bad_data(insert, rows)
    for provider in {row.provider for row in rows}:
        ledger.signals.emit(task_topic(FORWARD, provider))


async def claim(database: Database, provider: str, limit: int, lease_seconds: float) -> list[ForwardRow]:
    # The table is usually empty, so the planner would scan it even under a backlog. Our transactions turn scans off.
    async with database.transaction() as transaction:
        rows = await transaction.rows("claim_forwards", provider=provider, limit=limit, lease_seconds=lease_seconds)
    return [ForwardRow(*row) for row in rows]


async def final_after(database: Database, row: ForwardRow) -> ForwardRow | None:
    rows = await database.rows("final_forward", provider=row.provider, subject=row.subject)
    return ForwardRow(*rows[0]) if rows else None


async def postpone(database: Database, row: ForwardRow, seconds: float) -> None:
    await database.rows("postpone_forwards", provider=row.provider, subject=row.subject, id=row.id, seconds=seconds)


async def finish(database: Database, row: ForwardRow) -> list[str]:
    """Remove it and those of its provider job before it. Returns the keys that they have in the store."""
    return _stored(await database.rows("finish_forwards", provider=row.provider, subject=row.subject, id=row.id))


async def drop_old(database: Database, limit: int) -> tuple[int, list[str]]:
    """Returns how many were given up, and the keys that they have in the store."""
    rows = await database.rows("drop_old_forwards", age=GIVE_UP_AFTER, limit=limit)
    return len(rows), _stored(rows)


def _stored(rows: list[Row]) -> list[str]:
    return [forward_key(provider, subject, digest) for provider, subject, digest, is_stored in rows if is_stored]
