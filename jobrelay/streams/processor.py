"""Turns a batch of `provider-events` records into ledger changes."""

import logging
from collections.abc import Sequence

import msgspec

from jobrelay.ledger.events import Seen, add_dead_letters, apply_events
from jobrelay.ledger.ledger import Ledger
from jobrelay.schemas.observation import SCHEMA_VERSION, ProviderEvent

log = logging.getLogger(__name__)

_decode = msgspec.json.Decoder(ProviderEvent).decode


async def process_records(ledger: Ledger, records: Sequence[bytes]) -> None:
    """Once this returns, every record is applied, parked or a dead letter. Safe to repeat."""
    readable: list[tuple[bytes, Seen]] = []
    letters: list[tuple[bytes, str]] = []
    for record in records:
        try:
            event = _decode(record)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            letters.append((record, f"It is not a provider event: {error}."))
            continue
        if event.schema_version > SCHEMA_VERSION:
            letters.append((record, f"Its schema version, {event.schema_version}, is from a newer release."))
        elif event.observation is None:
            letters.append((record, event.problem or "It has no observation."))
        else:
            readable.append((record, (event, event.observation)))
    errors = await apply_events(ledger, [seen for _, seen in readable])
    letters += [(record, str(error)) for (record, _), error in zip(readable, errors, strict=True) if error]
    if letters:
        await add_dead_letters(ledger.database, letters)
        log.warning("Events kept as dead letters: %d. The first: %s", len(letters), letters[0][1])
