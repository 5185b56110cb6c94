"""Claiming due tasks, and keeping their leases alive.

A claim locks the job and skips those that others hold, so two workers never lease one task. A lease is a due time on
the database's clock, so a dead worker's task falls due again by itself, whatever the workers' own clocks say.
"""

import random
from collections.abc import Collection
from typing import NamedTuple

from msgspec import Struct

from jobrelay.ledger.claims import Claim, lease_tasks
from jobrelay.ledger.ledger import Ledger
from jobrelay.ledger.limits import Rate, take_tokens
from jobrelay.runtime.loops import IDLE_SECONDS
from jobrelay.schemas.states import TaskKind
from jobrelay.schemas.text import JsonText
from jobrelay.settings import MIB

# One claim loads, and one loop holds, about this much, however big the inputs are.
INPUT_BYTES_MAX = 64 * MIB
# This share of the claims of submits ignores priority, so that no job starves.
OLDEST_FIRST_SHARE = 0.1

_NEED_INPUT: tuple[TaskKind, ...] = ("submit", "lookup")
_ORDERS: dict[TaskKind, str] = {
    "submit": "lock_due_by_lane",
    "notify": "lock_due_by_lane",
    "progress": "lock_due_by_lane",
    "copy": "lock_due_copies",
    "poll": "lock_due_polls",
}


class Lanes(Struct, frozen=True):
    claims_max: int  # From each lane that is not busy.
    busy: list[str]


class Claims(NamedTuple):
    leased: list[Claim]
    wait_seconds: float  # Before it is worth asking again.
    left_none: bool


async def claim_tasks(
    ledger: Ledger, provider: str, kind: TaskKind, limit: int, rate: Rate | None = None, lanes: Lanes | None = None
) -> Claims:
    """Lease up to `limit` due tasks."""
    limit = min(limit, int(rate.burst)) if rate else limit
    # A lane offers twice the limit, so that it still fills a claim while another process has its oldest tasks locked.
    lanes = Lanes(min(lanes.claims_max, limit * 2), lanes.busy) if lanes else Lanes(limit * 2, [])
    async with ledger.batch() as batch:
        transaction = batch.transaction
        # Nothing is swept during a halt, since a restored ledger may not name every object that was announced.
        if kind == "sweep" and await transaction.rows("halted") != [(None,)]:
            return Claims([], IDLE_SECONDS, False)
        ((job_ids, next_due),) = await transaction.rows(
            _ORDERS.get(kind, "lock_oldest_due"),
            provider=provider,
            kind=kind,
            limit=limit,
            lane_limit=lanes.claims_max,
            busy_lanes=lanes.busy,
            by_priority=kind == "submit" and random.random() >= OLDEST_FIRST_SHARE,
        )
        found = len(job_ids)
        is_full = found >= min(limit, lanes.claims_max)
        wait_seconds = 0 if is_full else IDLE_SECONDS if next_due is None else next_due
        probe = None
        if job_ids and rate:
            grant = await take_tokens(transaction, rate, len(job_ids))
            if grant.count < len(job_ids) or len(job_ids) == limit:
                wait_seconds = grant.wait_seconds
            job_ids, probe = job_ids[: grant.count], grant.probe
        if not job_ids:
            return Claims([], wait_seconds, found == 0)
        inputs: dict[str, JsonText | None] = {}
        if kind in _NEED_INPUT:
            inputs = dict(await transaction.rows("load_inputs", job_ids=job_ids, bytes_max=INPUT_BYTES_MAX))
            if len(inputs) < len(job_ids):
                job_ids, wait_seconds = list(inputs), 0
        await batch.load(job_ids)
        claims = lease_tasks(batch, job_ids, kind, inputs, probe)
    return Claims(claims, wait_seconds, not is_full and len(job_ids) == found)


async def renew_leases(ledger: Ledger, claims: Collection[Claim], seconds: float) -> None:
    job_ids, lease_ids = [claim.job_id for claim in claims], [claim.lease_id for claim in claims]
    async with ledger.database.transaction() as transaction:
        transaction.run("renew_leases", job_ids=job_ids, lease_ids=lease_ids, seconds=float(seconds))
