"""Remembers the dead letters and unmatched events that were discarded, so that no replay brings them back."""

import hashlib
from collections.abc import Collection

import msgspec

from jobrelay.ledger import actions
from jobrelay.ledger.database import Database
from jobrelay.schemas.actions import Action
from jobrelay.schemas.observation import ProviderEvent


def of_letter(record: bytes, event: ProviderEvent | None) -> bytes:
    """An event is known by its arrival and not by its bytes, because an export writes it anew."""
    return _hash((event.provider, event.source, event.received_at, event.job_id) if event else record)


def of_unmatched(provider: str, provider_job_id: str, status: str) -> bytes:
    return _hash((provider, provider_job_id, status))


def _hash(identity: object) -> bytes:
    return hashlib.sha256(msgspec.json.encode(identity)).digest()


async def exist(database: Database) -> bool:
    return bool(await database.rows("any_discarded_events"))


async def among(database: Database, fingerprints: Collection[bytes]) -> set[bytes]:
    rows = await database.rows("discarded_events", fingerprints=list(fingerprints)) if fingerprints else []
    return {fingerprint for (fingerprint,) in rows}


async def add(database: Database, fingerprints: list[bytes]) -> None:
    await database.rows("add_discarded_events", fingerprints=fingerprints)


async def discard_unmatched(database: Database, event_ids: Collection[int], action: Action) -> list[int]:
    """Return the ids of those that were there."""
    async with database.transaction() as transaction:
        rows = await transaction.rows("remove_unmatched_events", ids=list(event_ids))
        transaction.run("add_discarded_events", fingerprints=[of_unmatched(*row[1:]) for row in rows])
        actions.record(transaction, action, len(rows))
    return sorted(row[0] for row in rows)
