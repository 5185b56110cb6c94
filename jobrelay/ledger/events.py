"""Applying provider events to jobs. An event that fits no job is parked."""

import asyncio
from collections.abc import Iterable
from datetime import datetime
from functools import partial
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from jobrelay.ledger import actions
from jobrelay.ledger.batch import Origin
from jobrelay.ledger.creation import NewJob, create_jobs
from jobrelay.ledger.database import Database, Transaction, isolating_bad_data
from jobrelay.ledger.ledger import Ledger
from jobrelay.ledger.reduction import reduced_among
from jobrelay.ledger.signals import task_topic
from jobrelay.lifecycle.facts import Observed, Replayed
from jobrelay.lifecycle.rules.sending import is_forgotten_fallback
from jobrelay.schemas.actions import Action
from jobrelay.schemas.identity import adopted_row
from jobrelay.schemas.names import inbox_prefix
from jobrelay.schemas.observation import Adoption, Observation, ProviderEvent
from jobrelay.schemas.records import JobRecord, JobRow, TimelineEntry

ADOPT = "adopt"
SHARE_EVENTS = 500
SHARES_AT_ONCE = 4
ProviderId = tuple[str, str]
Replay = Literal["report", "apply"]
Seen = tuple[ProviderEvent, Observation]


async def jobs_by_provider_id(database: Database | Transaction, ids: Iterable[ProviderId]) -> dict[ProviderId, str]:
    pairs = set(ids)
    if not pairs:
        return {}
    providers, provider_job_ids = map(list, zip(*pairs, strict=True))
    rows = await database.rows("jobs_by_provider_id", providers=providers, provider_job_ids=provider_job_ids)
    return {(provider, provider_job_id): job_id for provider, provider_job_id, job_id in rows}


class Outcome(Struct, frozen=True, gc=False):
    """What one event did. It has no job, before or after, if it fits none."""

    before: JobRecord | None
    after: JobRecord | None
    entries: list[TimelineEntry]


# None stands for an event of which there is nothing to report. An exception is one that will always recur.
Outcomes = list[Outcome | Exception | None]


async def apply_events(ledger: Ledger, events: list[Seen], replay: Replay | None = None) -> Outcomes:
    """Apply events in order, live or replayed."""
    if len(events) < 2 * SHARE_EVENTS:
        return await isolating_bad_data(partial(_apply, ledger, replay), events) if events else []
    # Side by side, so that PostgreSQL writes one share while we decide another. A provider job's events stay together.
    shares: list[list[Seen]] = [[] for _ in range(len(events) // SHARE_EVENTS)]
    places = [hash(seen.provider_job_id) % len(shares) for _, seen in events]
    for event, place in zip(events, places, strict=True):
        shares[place].append(event)
    turns = asyncio.Semaphore(SHARES_AT_ONCE)

    async def write(share: list[Seen]) -> Outcomes:
        async with turns:
            return await isolating_bad_data(partial(_apply, ledger, replay), share) if share else []

    outcomes = []
    for result in await asyncio.gather(*map(write, shares), return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        outcomes.append(iter(result))
    return [next(outcomes[place]) for place in places]


async def _apply(ledger: Ledger, replay: Replay | None, events: list[Seen]) -> Outcomes:
    outcomes: Outcomes = []
    unmatched: set[str] = set()
    dry_run = replay == "report"
    # An event that latches an end may start its download with this commit.
    async with ledger.batch(dry_run=dry_run, hand_over=True) as batch:
        job_ids = await job_ids_of(batch.transaction, events)
        await (batch.load if dry_run else batch.lock)(named := {job_id for job_id in job_ids if job_id})
        reduced = await reduced_among(batch.transaction, named - batch.jobs.keys())
        for job_id, (event, seen) in zip(job_ids, events, strict=True):
            if job_id in reduced:
                if event.payload_key and not dry_run:
                    folder = inbox_prefix(event.provider, seen.provider_job_id)
                    batch.transaction.run("set_garbage_due", prefix=folder, seconds=0.0)
                outcomes.append(None)
                continue
            job = batch.jobs.get(job_id) if job_id else None
            if job is None or not _is_at(job.row, event):
                origin: Origin = "orphan" if event.job_id else "foreign" if event.foreign else "unknown"
                batch.park(event.provider, seen, origin, event)
                unmatched.add(event.provider)
                outcomes.append(Outcome(None, None, []))
                continue
            start = len(batch.timeline)
            told = (job.row.job_id, seen, event.source, event.attempt, event.echoed, event.provider)
            if replay:
                changed, then = output_changed(event, seen), event.observation.output if event.observation else None
                fact = Replayed(*told, output_changed=changed, logged_output=then, is_recovery=bool(ledger.writer))
                now = batch.apply(fact)
            else:
                now = batch.apply(Observed(*told))
            if batch.rule_errors:
                outcomes.append(batch.rule_errors.pop())
            elif replay and (now.reviews or len(batch.timeline) > start):
                outcomes.append(Outcome(job, now, batch.timeline[start:]))
            else:
                outcomes.append(None)
    for provider in unmatched:
        ledger.signals.emit(task_topic(ADOPT, provider))
    return outcomes


def _is_at(row: JobRow, event: ProviderEvent) -> bool:
    return row.provider == event.provider or is_forgotten_fallback(row, event.attempt, event.provider)


async def job_ids_of(database: Database | Transaction, events: list[Seen]) -> list[str | None]:
    unnamed = ((event.provider, seen.provider_job_id) for event, seen in events if event.job_id is None)
    bound = await jobs_by_provider_id(database, unnamed)
    return [event.job_id or bound.get((event.provider, seen.provider_job_id)) for event, seen in events]


def output_changed(event: ProviderEvent, seen: Observation) -> bool:
    then = event.observation
    return then is not None and then.state == seen.state and then.output != seen.output


async def park(ledger: Ledger, provider: str, seen: Observation, origin: Origin) -> None:
    async with ledger.batch() as batch:
        await batch.transaction.start()
        batch.park(provider, seen, origin)


class _Parked(Struct, frozen=True, array_like=True, gc=False):
    job_id: str | None
    seen: Observation
    source: Literal["webhook", "poll"]
    adoption: Adoption | None


_decode_parked = msgspec.json.Decoder(_Parked).decode


async def settle_parked(
    ledger: Ledger,
    provider: str,
    adopt_into: str | None,
    limit: int | None,
    named: list[str] | None = None,
    action: Action | None = None,
) -> int:
    """Apply parked events whose job is now known, and adopt those that can be. Returns how many it took.

    With `named`, it takes only the events of these provider jobs, which an operator has chosen.
    """
    account = ledger.settings.providers.get(provider)
    default_model = account.default_model if account else None
    needs_model = ledger.policy_of(provider).reads_under_model and not default_model
    async with ledger.batch() as batch:
        rows = await batch.transaction.rows(
            "take_parked_events",
            provider=provider,
            adopting=adopt_into is not None,
            needs_model=needs_model,
            limit=limit,
            named=named,
        )
        parked = [_decode_parked(text) for (text,) in rows]
        known = [(it.job_id, it) for it in parked if it.job_id]
        to_lock = frozenset(job_id for job_id, _ in known)
        strangers = [it for it in parked if not it.job_id]
        if strangers and adopt_into:
            # The first event to say whose a provider job is decides, since it can become only one job.
            adoptions = {it.seen.provider_job_id: it.adoption for it in reversed(strangers) if it.adoption}
            new = []
            for it in strangers:
                adoption = adoptions.get(it.seen.provider_job_id, Adoption())
                adoption = replace(adoption, model=adoption.model or default_model)
                row = adopted_row(adopt_into, provider, it.seen, adoption, batch.transaction.now)
                new.append(NewJob(row, None, it.seen, it.source))
            created = await create_jobs(batch, new, also_lock=to_lock)
            known += [(job.job.row.job_id, it) for job, it in zip(created, strangers, strict=True) if not job.is_new]
        else:
            await batch.lock(to_lock)
        for job_id, it in known:
            if job_id in batch.jobs:  # A reduced job takes no event.
                batch.apply(Observed(job_id, it.seen, it.source))
        actions.record(batch.transaction, action, len(rows))
    return len(rows)


async def parked_adoption(database: Database, provider: str, provider_job_id: str) -> Adoption | None:
    rows = await database.rows("parked_adoption", provider=provider, provider_job_id=provider_job_id)
    return msgspec.json.decode(rows[0][0], type=Adoption) if rows else None


async def list_unmatched(database: Database, before: int, limit: int) -> list[tuple[int, str, str, str, datetime]]:
    return await database.rows("list_unmatched_events", before=before, limit=limit)


async def named_unmatched(database: Database, event_ids: Iterable[int]) -> list[tuple[int, str, str]]:
    """The id, account and provider job of those of these events that are still parked."""
    return await database.rows("named_unmatched_events", ids=list(event_ids))


async def unidentified(database: Database, provider: str, limit: int) -> list[str]:
    """Provider jobs with parked events that may be an uncertain create's."""
    return [it for (it,) in await database.rows("unidentified_events", provider=provider, limit=limit)]


async def set_identified(database: Database, provider: str, provider_job_id: str, *, is_ours: bool) -> None:
    origin = "orphan" if is_ours else "foreign"
    await database.rows("set_event_origin", provider=provider, provider_job_id=provider_job_id, origin=origin)
