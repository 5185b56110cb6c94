"""The ledger's side of a replay or a recovery."""

import logging
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from copy import copy
from datetime import datetime, timedelta
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import asdict

from jobrelay.ledger import fit, waiting
from jobrelay.ledger.batch import as_json
from jobrelay.ledger.database import Database, Row
from jobrelay.ledger.ledger import Ledger
from jobrelay.ledger.signals import task_topic
from jobrelay.lifecycle.facts import Corrected, Displaced, Erased, MayHaveBeenSent, Recovered, Superseded
from jobrelay.net.sealing import unseal
from jobrelay.schemas.errors import Unavailable
from jobrelay.schemas.events import Outgoing, Transition
from jobrelay.schemas.marker import Marker
from jobrelay.schemas.records import JobRow
from jobrelay.schemas.states import EndState, is_end
from jobrelay.settings import Settings

log = logging.getLogger(__name__)

PAGE = 500


class Standing(NamedTuple):
    job_id: str
    tenant: str
    provider_job_id: str | None
    provider_status: str | None
    latched: EndState | None
    erased: bool


async def standings(database: Database, job_ids: Collection[str]) -> dict[str, Standing]:
    async with database.transaction() as transaction:
        return {row[0]: Standing(*row) for row in await transaction.rows("job_standings", job_ids=list(job_ids))}


async def record_gap(ledger: Ledger, partition: int, lost: range) -> bool:
    """Keep the alarm, and make every open job's poll due. False if this gap is already known."""
    async with ledger.database.transaction() as transaction:
        if not await transaction.rows("record_gap", partition=partition, first=lost[0], last=lost[-1]):
            return False
        transaction.run("poll_every_job")
    for provider in ledger.settings.providers:
        ledger.signals.emit(task_topic("poll", provider))
    return True


async def begin(ledger: Ledger, by: str) -> Ledger:
    """Close the ledger to everyone else, and return it as the recovery may write it."""
    own = copy(ledger)
    own.writer, own.local_loops = f" {by}", {}
    how = "by itself" if by.startswith("publisher_") else "with `jobrelay recover`, which must run to its end"
    await ledger.database.rows("begin_recovery", writer=own.writer, reason=f"the ledger is being recovered {how}")
    return own


async def doubt_completions(ledger: Ledger, private_topic_of: waiting.TopicOf, topics: Collection[str]) -> None:
    """Neither marker nor transitions tell whether a private topic has a completion, so the publisher is to look."""
    async with ledger.database.transaction(ledger.writer) as transaction:
        transaction.run("doubt_all_waiting")
    after = 0
    while topics and (rows := await ledger.database.rows("outbox_rows", after=after, limit=20)):
        async with ledger.database.transaction(ledger.writer) as transaction:
            waiting.divert(transaction, rows, private_topic_of, topics, in_doubt=True)
        after = rows[-1][0]


async def drop_batches(ledger: Ledger, last: int) -> int:
    """Drop the batches that Kafka has, and return how many events they held."""
    async with ledger.database.transaction(ledger.writer) as transaction:
        rows = await transaction.rows("drop_batches", batch=last)
    return sum(len(waiting.decode_events(events)) for (events,) in rows)


async def import_transitions(
    ledger: Ledger, transitions: list[Transition], private_topic_of: waiting.TopicOf
) -> set[str]:
    """Bring jobs up to what was published, announcing nothing. Returns the ids of those that moved."""
    _unseal_callback_urls(ledger.settings, transitions)
    latest = {transition.job_id: transition.job for transition in transitions}
    inputs = {transition.job_id: transition.input for transition in transitions if transition.input}
    blank: dict[str, Any] = {"state": "creating", "finished_at": None, "erased_at": None, "error": None, "output": None}
    beginnings = {job_id: JobRow(**asdict(row) | blank) for job_id, row in latest.items()}
    async with ledger.batch() as batch:
        transaction, published = batch.transaction, as_json(list(latest.values()))
        displaced: dict[str, str] = dict(await transaction.rows("displace_jobs", jobs=published))
        if reopened := [job_id for (job_id,) in await transaction.rows("unpublished_ends", jobs=published)]:
            await batch.lock(reopened)  # The batch then knows what the usage totals have counted of them.
            transaction.run("undo_ends", job_ids=reopened)
        new = {
            job_id
            for (job_id,) in await transaction.rows("insert_recovered_jobs", jobs=as_json(list(beginnings.values())))
        }
        for job_id in new:
            batch.add_inserted(beginnings[job_id], inputs.get(job_id))
        superseded = await transaction.rows("newly_superseded", jobs=published)
        corrected = {it.retry_of: it.job_id for it in latest.values() if it.retry_of and it.key_kind == "correction"}
        await batch.lock({*latest, *displaced, *corrected, *(job_id for job_id, _ in superseded)} - new)
        for it in transitions:
            batch.apply(Recovered(it.job_id, it.job, it.state, it.assets, it.handle, it.borrowed), announce=False)
            if it.job.erased_at:
                batch.apply(Erased(it.job_id, "recover"), announce=False)
        if batch.rule_errors:
            raise batch.rule_errors[0]
        moved = {entry.job_id for entry in batch.timeline}
        # The completion for a private topic may have been waiting when its job's end was published.
        ended = (batch.jobs[it.job_id].row for it in batch.timeline if it.state and is_end(it.state))
        kept_since = transaction.now - timedelta(days=ledger.settings.kafka.retention_days)
        topics = {
            row.job_id: name
            for row in ended
            if (name := private_topic_of(row.tenant, row.route))
            and row.shadow_of is None
            and (row.finished_at or kept_since) > kept_since
        }
        waiting.add(transaction, topics, in_doubt=True)
        for job_id in corrected.keys() & batch.jobs.keys():  # An original's own transitions may have expired.
            batch.apply(Corrected(job_id, corrected[job_id]))
        for job_id, first_id in displaced.items():
            batch.apply(Displaced(job_id, first_id))
        for job_id, highest in superseded:
            batch.apply(Superseded(job_id, highest, may_have_been_sent=True))
    return moved


def _unseal_callback_urls(settings: Settings, transitions: list[Transition]) -> None:
    for it in transitions:
        if it.sealed_callback_url:
            it.job.callback_url = unseal(settings, it.job_id, it.sealed_callback_url)
            if it.job.callback_url is None and it.state == "creating":
                log.warning("The callback URL of %s was sealed under a dropped secret key, and is lost.", it.job_id)


async def outbox_rows(database: Database) -> AsyncIterator[tuple[int, list[Outgoing]]]:
    after = 0
    while rows := await database.rows("outbox_rows", after=after, limit=20):
        for after, events in rows:
            yield after, waiting.decode_events(events)


async def drop_from_outbox(ledger: Ledger, is_stale: Callable[[Outgoing], bool]) -> int:
    dropped = 0
    async for row_id, events in outbox_rows(ledger.database):
        kept = [event for event in events if not is_stale(event)]
        if len(kept) < len(events):
            async with ledger.database.transaction(ledger.writer) as transaction:
                transaction.run("rewrite_outbox_row", id=row_id, events=msgspec.msgpack.encode(kept))
            dropped += len(events) - len(kept)
    return dropped


async def doubt_unsent(ledger: Ledger) -> int:
    """Doubt every create that has no provider job yet, and return how many of them were unsent."""

    async def doubt(rows: list[Row]) -> None:
        async with ledger.batch() as batch:
            await batch.lock([job_id for (job_id,) in rows])
            for job_id in list(batch.jobs):
                batch.apply(MayHaveBeenSent(job_id))

    after, count = "", 0
    while rows := await ledger.database.rows("unsettled_jobs", after=after, limit=PAGE):
        await doubt(rows)
        after = rows[-1][0]
    while rows := await ledger.database.rows("unsent_jobs", limit=PAGE):
        await doubt(rows)
        count += len(rows)
    return count


async def finish(
    ledger: Ledger, marker: Marker, topic_ids: Mapping[str, str], lost: Collection[str], generation: str | None
) -> None:
    """Go on from Kafka's marker, and open the ledger."""
    async with ledger.database.transaction(ledger.writer) as transaction:
        if not await transaction.rows("finish_recovery", writer=ledger.writer, **asdict(marker)):
            raise Unavailable("Another recovery has taken over")
        await fit.record_topics(transaction, topic_ids, lost)
        if generation:
            transaction.run("begin_generation", generation=generation)
            transaction.run("poll_every_job")


async def orphans_since(database: Database, after_seconds: float) -> tuple[datetime, datetime] | None:
    """From when the providers' lists are to be searched, and the time of the recovery that asks for it."""
    rows = await database.rows("orphans_since", seconds=float(after_seconds))
    return rows[0] if rows else None


async def orphans_searched(database: Database, recovered_at: datetime) -> None:
    await database.rows("orphans_searched", recovered_at=recovered_at)


async def recent_models(database: Database, provider: str) -> list[str]:
    return [model for (model,) in await database.rows("recent_models", provider=provider)]


async def orphans(database: Database) -> list[tuple[str, str]]:
    """The account and id of each provider job that names a job which the ledger lacks."""
    return await database.rows("orphans")
