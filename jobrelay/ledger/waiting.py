"""Completions that wait outside the outbox: those whose topic takes none, and those that are to be published again.

A completion moves between here and the outbox only while a batch is sealed, in the same transaction, so it is always in
exactly one of them. Only the job's id waits. The event is made afresh, so an erasure meanwhile reaches it.
"""

from collections.abc import AsyncIterator, Callable, Collection, Mapping
from datetime import datetime
from typing import NamedTuple

import msgspec

from jobrelay.ledger.batch import as_json, decode_jobs
from jobrelay.ledger.database import Database, Row, Transaction
from jobrelay.schemas.events import Outgoing, completion_event

RELEASED_MAX = 200
PAGE = 1000

# Gives the completions topic of a tenant and a route. One that knows only private topics gives None for the rest.
TopicOf = Callable[[str, str | None], str | None]

decode_events = msgspec.msgpack.Decoder(list[Outgoing]).decode


class Routing(NamedTuple):
    private_topic_of: TopicOf
    closed: frozenset[str]  # The private topics that take nothing now.
    api_url: str


class Doubted(NamedTuple):
    id: int
    job_id: str
    finished_at: datetime


def add(transaction: Transaction, topics: Mapping[str, str], *, in_doubt: bool) -> None:
    """Make the completions of these jobs wait. `topics` gives each job's topic."""
    if topics:
        transaction.run("add_waiting", job_ids=list(topics), topics=list(topics.values()), in_doubt=in_doubt)


def divert(
    transaction: Transaction, rows: list[Row], topic_of: TopicOf, topics: Collection[str], *, in_doubt: bool = False
) -> tuple[list[Row], int]:
    """Move the completions for `topics` out of these outbox rows. Returns the rows that result, and how many moved."""
    result, moved = [], {}
    for row_id, packed in rows:
        kept = []
        for event in (events := decode_events(packed)):
            if event.stream == "completions" and (name := topic_of(event.tenant, event.route)) and name in topics:
                moved[event.job_id] = name
            else:
                kept.append(event)
        if len(kept) < len(events):
            packed = msgspec.msgpack.encode(kept)
            transaction.run("rewrite_outbox_row", id=row_id, events=packed)
        result.append((row_id, packed))
    add(transaction, moved, in_doubt=in_doubt)
    return result, len(moved)


async def exchange(transaction: Transaction, rows: list[Row], routing: Routing, batch: int) -> tuple[list[Row], bool]:
    """Divert a new batch's completions that must wait, and add those whose turn has come. Also says if more may."""
    queues: dict[str, bool] = dict(await transaction.rows("waiting_topics"))
    rows, diverted = divert(transaction, rows, routing.private_topic_of, routing.closed | queues.keys())
    ready = [name for name, is_in_doubt in queues.items() if not is_in_doubt and name not in routing.closed]
    # More leave than have just joined, so that a backlog shrinks under any load.
    taken = await transaction.rows("take_waiting", topics=ready, limit=RELEASED_MAX + diverted) if ready else []
    if not taken:
        return rows, False
    ((records,),) = await transaction.rows("load_jobs", job_ids=[job_id for (job_id,) in taken])
    jobs = {job.row.job_id: job for job in decode_jobs(records)}
    packed = msgspec.msgpack.encode([completion_event(jobs[job_id], routing.api_url) for (job_id,) in taken])
    ((row_id,),) = await transaction.rows("add_sealed_row", events=packed, batch=batch)
    return [*rows, (row_id, packed)], True


async def in_doubt(database: Database, closed: Collection[str], limit: int) -> list[Doubted]:
    """Return the newest completions in doubt, except those for closed topics."""
    return [Doubted(*row) for row in await database.rows("waiting_in_doubt", closed=list(closed), limit=limit)]


async def settle(database: Database, doubted: list[Doubted], missing: Collection[str]) -> None:
    """Keep those whose job is among the `missing`, to be sent, and drop the rest."""
    for start in range(0, len(doubted), PAGE):
        page = doubted[start : start + PAGE]
        async with database.transaction("") as transaction:
            transaction.run("confirm_waiting", ids=[it.id for it in page if it.job_id in missing])
            transaction.run("drop_waiting", ids=[it.id for it in page if it.job_id not in missing])


async def job_pages(database: Database) -> AsyncIterator[list[str]]:
    after = ""
    while rows := await database.rows("waiting_jobs", after=after, limit=PAGE):
        yield [job_id for (job_id,) in rows]
        after = rows[-1][0]


async def republish(
    database: Database, topic_of: TopicOf, since: datetime, until: datetime | None, **selection: str | None
) -> int:
    """Put the completions of the chosen jobs in doubt, all or none, and return how many there are."""
    chosen = {"since": since, "until": until, **selection}
    owners = [
        {"tenant": tenant, "route": route, "topic": topic_of(tenant, route)}
        for tenant, route in await database.rows("owners_to_republish", **chosen)
    ]
    return int((await database.rows("republish", owners=as_json(owners), **chosen))[0][0])
