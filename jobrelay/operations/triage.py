"""Retries or discards the events that moved no job: dead letters and unmatched events. A repeat is safe."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from jobrelay.ledger import actions, dead_letters, discards
from jobrelay.ledger.database import Database
from jobrelay.ledger.dead_letters import DeadLetter
from jobrelay.ledger.events import named_unmatched, settle_parked
from jobrelay.ledger.ledger import Ledger
from jobrelay.operations.replay import Replayer
from jobrelay.schemas.actions import Action
from jobrelay.schemas.views import EventsOutcome, KeptEvent
from jobrelay.streams.processor import NotAnEvent, decode_event

_NO_JOB = "No job has its provider job. To make one, name a tenant to adopt it into."
_MAY_BE_OURS = "It may belong to a create of ours that is not yet settled, or it needs a model and has none."


async def retry_letters(
    replayer: Replayer, letter_ids: Sequence[int], action: Action, advance: Callable[[int], None] = lambda count: None
) -> EventsOutcome:
    """Read letters with today's adapters, and apply and remove those that work."""
    database, outcome = replayer.ledger.database, EventsOutcome()
    if letter_ids:
        await actions.record_start(database, action)
    async for letters in dead_letters.pages(database, letter_ids):
        differences = await replayer.replay([letter.record for letter in letters], "apply")
        problems = {record: it.detail for record, it in differences if it.kind == "unreadable"}
        done = [letter for letter in letters if letter.record not in problems]
        await dead_letters.remove(database, [letter.record for letter in done])
        outcome.cleared += [letter.id for letter in done]
        outcome.kept += [KeptEvent(it.id, problems[it.record]) for it in letters if it.record in problems]
        advance(len(letters))
    return _with_missing(outcome, letter_ids)


async def discard_letters(database: Database, letter_ids: Sequence[int], action: Action) -> EventsOutcome:
    outcome = EventsOutcome()
    async for letters in dead_letters.pages(database, letter_ids):
        await discards.add(database, [_fingerprint(letter) for letter in letters])
        await dead_letters.remove(database, [letter.record for letter in letters], action)
        outcome.cleared += [letter.id for letter in letters]
    return _with_missing(outcome, letter_ids)


async def retry_unmatched(
    ledger: Ledger, event_ids: Sequence[int], adopt_into: str | None, action: Action
) -> EventsOutcome:
    """Each event takes the others of its provider job along, so that their job misses none."""
    events, accounts = await named_unmatched(ledger.database, event_ids), ledger.settings.providers
    problems = {}
    for provider in {provider for _, provider, _ in events}:
        if adopt_into and not (provider in accounts and accounts[provider].serves(adopt_into)):
            problems[provider] = f"The settings give the tenant {adopt_into} no account named {provider!r}."
            continue
        named = [it for _, name, it in events if name == provider]
        await settle_parked(
            ledger, provider, adopt_into, None, named, replace(action, tenant=adopt_into, subject=provider)
        )
        problems[provider] = _MAY_BE_OURS if adopt_into else _NO_JOB
    left = await named_unmatched(ledger.database, event_ids)
    cleared = sorted({it for it, _, _ in events} - {it for it, _, _ in left})
    kept = [KeptEvent(it, problems.get(provider, _NO_JOB)) for it, provider, _ in left]
    return _with_missing(EventsOutcome(cleared, kept), event_ids)


async def discard_unmatched(database: Database, event_ids: Sequence[int], action: Action) -> EventsOutcome:
    return _with_missing(EventsOutcome(await discards.discard_unmatched(database, event_ids, action)), event_ids)


def _fingerprint(letter: DeadLetter) -> bytes:
    event = None
    with suppress(NotAnEvent):
        event = decode_event(letter.record)
    return discards.of_letter(letter.record, event)


def _with_missing(outcome: EventsOutcome, asked: Sequence[int]) -> EventsOutcome:
    outcome.missing = sorted({*asked} - {*outcome.cleared} - {it.id for it in outcome.kept})
    return outcome
