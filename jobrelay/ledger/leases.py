"""Claiming due tasks, and keeping their leases alive. Time is always the database's."""

import logging
from collections.abc import Collection

from msgspec import Struct

from jobrelay.ledger.batch import JobBatch
from jobrelay.ledger.ledger import Ledger
from jobrelay.ledger.limits import Rate, take_tokens
from jobrelay.runtime.loops import IDLE_SECONDS
from jobrelay.schemas.facts import Claimed
from jobrelay.schemas.names import new_id
from jobrelay.schemas.records import JobRecord
from jobrelay.schemas.settings import MIB
from jobrelay.schemas.states import TaskKind
from jobrelay.schemas.text import JsonText

log = logging.getLogger(__name__)

# One claim loads, and one loop holds, about this much, however big the inputs are.
INPUT_BYTES_MAX = 64 * MIB

_NEED_INPUT: tuple[TaskKind, ...] = ("submit", "lookup")
_ORDERS: dict[TaskKind, str] = {
    "submit": "lock_due_by_lane",
    "notify": "lock_due_by_lane",
    "copy": "lock_due_by_expiry",
}


class Lanes(Struct, frozen=True):
    claims_max: int  # From each lane that is not busy.
    busy: list[str]


class Claim(Struct, frozen=True, gc=False):
    """`lease_id` is the fencing token: a report that carries a lost one changes nothing."""

    job: JobRecord
    lease_id: str
    input: JsonText | None
    is_probe: bool

    @property
    def job_id(self) -> str:
        return self.job.row.job_id


async def claim_tasks(
    ledger: Ledger, provider: str, kind: TaskKind, limit: int, rate: Rate | None = None, lanes: Lanes | None = None
) -> tuple[list[Claim], float]:
    """Lease up to `limit` due tasks. Also returns how long to wait before asking again."""
    limit = min(limit, int(rate.burst)) if rate else limit
    # Twice the limit, so that a lane still fills a claim while another process has its oldest tasks locked.
    lanes = lanes or Lanes(limit * 2, [])
    async with ledger.batch() as batch:
        transaction = batch.transaction
        # A restored ledger may not name every object that was announced.
        if kind == "sweep" and await transaction.rows("halted") != [(None,)]:
            return [], IDLE_SECONDS
        ((job_ids, next_due),) = await transaction.rows(
            _ORDERS.get(kind, "lock_oldest_due"),
            provider=provider,
            kind=kind,
            limit=limit,
            lane_limit=lanes.claims_max,
            busy_lanes=lanes.busy,
        )
        wait_seconds = (
            0 if len(job_ids) >= min(limit, lanes.claims_max) else IDLE_SECONDS if next_due is None else next_due
        )
        is_probe = False
        if job_ids and rate:
            grant = await take_tokens(transaction, rate, len(job_ids))
            if grant.count < len(job_ids) or len(job_ids) == limit:
                wait_seconds = grant.wait_seconds
            job_ids, is_probe = job_ids[: grant.count], grant.is_probe
        if not job_ids:
            return [], wait_seconds
        inputs: dict[str, JsonText | None] = {}
        if kind in _NEED_INPUT:
            inputs = dict(await transaction.rows("load_inputs", job_ids=job_ids, bytes_max=INPUT_BYTES_MAX))
            if len(inputs) < len(job_ids):
                job_ids, wait_seconds = list(inputs), 0
        await batch.load(job_ids)
        claims = []
        for job_id in job_ids:
            if lease_id := await _lease(batch, job_id, kind):
                claims.append(Claim(batch.jobs[job_id], lease_id, inputs.get(job_id), is_probe))
    return claims, wait_seconds


async def _lease(batch: JobBatch, job_id: str, kind: TaskKind) -> str | None:
    lease_id = new_id("lease")
    try:
        job = batch.apply(Claimed(job_id, kind, lease_id))
    except Exception as error:
        # One job that trips a bug must not sit at the head of the queue.
        log.exception("Cannot start the %s task of %s", kind, job_id)
        await batch.transaction.run("put_off_task", job_id=job_id, kind=kind, error=type(error).__name__)
        del batch.jobs[job_id]
        return None
    return lease_id if any(task.lease_id == lease_id for task in job.tasks) else None


async def renew_leases(ledger: Ledger, claims: Collection[Claim], seconds: float) -> None:
    job_ids, lease_ids = [claim.job_id for claim in claims], [claim.lease_id for claim in claims]
    async with ledger.database.transaction() as transaction:
        await transaction.run("renew_leases", job_ids=job_ids, lease_ids=lease_ids, seconds=float(seconds))
