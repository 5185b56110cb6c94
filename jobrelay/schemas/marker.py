"""The publisher's marker: which batch Kafka last committed, and whether that fits the ledger."""

from msgspec import Struct


class Marker(Struct, frozen=True):
    ledger_id: str
    batch: int
    hash: str  # Chained over every batch up to this one.


class Position(Struct, frozen=True):
    """The ledger's side: the last batch that it sealed, and the last that it knows to be committed."""

    sealed: Marker
    retired: Marker


def is_ahead(marker: Marker | None, position: Position) -> bool:
    """Whether Kafka has batches of this same ledger that this copy of it has never sealed."""
    return marker is not None and marker.ledger_id == position.sealed.ledger_id and marker.batch > position.sealed.batch


def lacks_batches(marker: Marker | None, position: Position) -> bool:
    """Whether Kafka has lost batches that this ledger has published."""
    if marker is None:
        return position.sealed.batch > 0
    return marker.ledger_id == position.retired.ledger_id and marker.batch < position.retired.batch


def mismatch(marker: Marker | None, before: Position, after: Position) -> str | None:
    """Why the topics and the ledger do not belong together, if so. The marker was read between the two positions."""
    if marker is None:
        return None if before.sealed.batch == 0 else "the ledger has published batches, and Kafka has no marker"
    if marker.ledger_id != after.sealed.ledger_id:
        return "the topics were written from another ledger"
    if marker.batch > after.sealed.batch:
        return f"Kafka has batch {marker.batch}, and the ledger stops at {after.sealed.batch}"
    if marker.batch < before.retired.batch:
        return f"the ledger has published batch {before.retired.batch}, and Kafka stops at {marker.batch}"
    known = (before.retired, before.sealed, after.retired, after.sealed)
    if any(ours.batch == marker.batch and ours.hash != marker.hash for ours in known):
        return f"batch {marker.batch} differs between Kafka and the ledger"
    return None
