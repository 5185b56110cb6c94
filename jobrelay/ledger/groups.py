"""Closes and ends groups. Each step commits with its events, which then leave through the outbox as a job's do."""

from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple, get_args

import msgspec
from msgspec.structs import asdict

from jobrelay.ledger import actions, signals
from jobrelay.ledger.batch import as_json
from jobrelay.ledger.database import Database, Transaction
from jobrelay.ledger.ledger import Ledger
from jobrelay.net.sealing import seal, unseal
from jobrelay.schemas.actions import Action
from jobrelay.schemas.bills import ZERO, money
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.groups import Group, GroupEnd, GroupTransition, group_event_id, group_key
from jobrelay.schemas.states import State, is_end
from jobrelay.schemas.views import Cost

ENDS_AT_ONCE = 100


class Closing(NamedTuple):
    closed_at: datetime
    ended_at: datetime | None
    callback_url: str | None
    callback_outcome: str | None


class Callback(NamedTuple):
    key: str
    tenant: str
    url: str
    event: str
    tries: int


async def closing(database: Database | Transaction, tenant: str, name: str) -> Closing | None:
    return next((Closing(*row) for row in await database.rows("group_row", key=group_key(tenant, name))), None)


async def read(database: Database | Transaction, tenant: str, name: str) -> Group:
    closed = await closing(database, tenant, name)
    rows = await database.rows("group_figures", tenant=tenant, name=name)
    if not (rows or closed):
        raise Refusal(404, "group_not_found", f"No job has the group {name!r}.")
    states = dict.fromkeys(get_args(State), 0) | {state: count for state, count, *_ in rows}
    ended, cost = [row for row in rows if is_end(row[0])], None
    if ended and all(count == priced for _, count, priced, *_ in ended):
        *_, amounts, currencies, are_stated = zip(*ended, strict=True)
        cost = Cost(money(sum(amounts, ZERO)), currencies[0], "provider" if all(are_stated) else "price_list")
    return Group(
        group=name,
        tenant=tenant,
        jobs=sum(states.values()),
        states=states,
        cost=cost,
        closed_at=closed.closed_at if closed else None,
        ended_at=closed.ended_at if closed else None,
        callback=closed.callback_outcome if closed else None,
    )


async def last_tries(database: Database, tenant: str, name: str) -> dict[str, State | None]:
    """The latest try of each of the group's requests, in the order of their keys. An erased one has no state."""
    keys: dict[str, str] = {}
    latest: dict[str, tuple[str, State | None]] = {}
    for job_id, key, retry_of, state in await database.rows("group_members", tenant=tenant, name=name):
        keys[job_id] = keys.get(retry_of) or key
        latest[keys[job_id]] = job_id, state
    return dict(latest[key] for key in sorted(latest))


async def users(database: Database, tenant: str, name: str) -> set[str | None]:
    return {user for (user,) in await database.rows("group_users", tenant=tenant, name=name)}


async def close(ledger: Ledger, tenant: str, name: str, callback_url: str | None, action: Action | None) -> None:
    key, settings = group_key(tenant, name), ledger.settings
    async with ledger.batch() as batch:
        transaction = batch.transaction
        transaction.run("lock_groups", keys=[key])
        if closed := await closing(transaction, tenant, name):
            was_sent = closed.callback_url is None and closed.callback_outcome is not None
            if callback_url not in (None, closed.callback_url) and not was_sent:
                raise Refusal(409, "group_closed", "This group was already closed, and not with this `callback_url`.")
            return
        await read(transaction, tenant, name)  # A mistyped name must not end as an empty group.
        transition = GroupTransition(tenant=tenant, name=name, closed_at=transaction.now)
        if callback_url and settings.kafka.keep_inputs:
            transition.sealed_callback_url = seal(settings.secret_key.get_secret_value(), key, callback_url)
        _write(transaction, [transition], {key: callback_url})
        actions.record(transaction, action)
        batch.announce(transition.outgoing())
    ledger.signals.emit(signals.GROUPS)


async def end_finished(ledger: Ledger) -> bool:
    """End the closed groups that have no open job. Returns whether more may be waiting."""
    async with ledger.batch() as batch:
        transaction, ends = batch.transaction, []
        for tenant, name, closed_at in await transaction.rows("lock_finished_groups", limit=ENDS_AT_ONCE):
            group, now = await read(transaction, tenant, name), transaction.now
            group.ended_at = now
            event = GroupEnd(id=group_event_id(group_key(tenant, name)), subject=name, time=now, data=group)
            text = msgspec.json.encode(event).decode()
            ends.append(GroupTransition(tenant=tenant, name=name, closed_at=closed_at, ended_at=now, event=text))
            batch.announce(ends[-1].outgoing())
        _write(transaction, ends, {})
    if ends:
        ledger.signals.emit(signals.GROUP_CALLBACKS)
    return len(ends) == ENDS_AT_ONCE


async def ended_between(
    database: Database, since: datetime, until: datetime | None, tenant: str | None
) -> dict[str, int]:
    """By each group's key, how often its event has been announced again."""
    return dict(await database.rows("groups_to_republish", since=since, until=until, tenant=tenant))


async def announce_again(ledger: Ledger, counts: Mapping[str, int]) -> int:
    """Queue the ends of these groups, unless another run has done so since `ended_between`. Returns how many."""
    keys, queued = list(counts), 0
    for start in range(0, len(keys), ENDS_AT_ONCE):
        page = keys[start : start + ENDS_AT_ONCE]
        async with ledger.batch() as batch:
            rows = await batch.transaction.rows("claim_group_events", keys=page, counts=[counts[it] for it in page])
            for tenant, name, closed_at, ended_at, event in rows:
                # The transition goes too, since it tells a recovery that the event has been published.
                end = GroupTransition(tenant=tenant, name=name, closed_at=closed_at, ended_at=ended_at, event=event)
                batch.announce(end.outgoing())
        queued += len(rows)
    return queued


async def import_transitions(ledger: Ledger, transitions: list[GroupTransition]) -> None:
    """Bring groups up to what was published, announcing nothing."""
    settings = ledger.settings
    urls = {it.key: unseal(settings, it.key, it.sealed_callback_url) for it in transitions if it.sealed_callback_url}
    async with ledger.database.transaction(ledger.writer) as transaction:
        _write(transaction, transitions, urls)


def _write(transaction: Transaction, transitions: list[GroupTransition], urls: Mapping[str, str | None]) -> None:
    if transitions:
        rows = as_json([asdict(it) | {"key": it.key} for it in transitions])
        transaction.run("write_groups", groups=rows, urls=as_json(urls))


async def claim_callbacks(database: Database, limit: int, seconds: float, busy_tenants: list[str]) -> list[Callback]:
    rows = await database.rows("claim_group_callbacks", limit=limit, seconds=float(seconds), busy_tenants=busy_tenants)
    return [Callback(*row) for row in rows]


async def record_callback(database: Database, callback: Callback, outcome: str, wait_seconds: float | None) -> None:
    """With no `wait_seconds`, that was the last try."""
    values = {"key": callback.key, "tries": callback.tries, "outcome": outcome}
    await database.rows("record_group_callback", seconds=wait_seconds and float(wait_seconds), **values)
