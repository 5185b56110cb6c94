"""Leases a task in the very commit that makes it due, when a loop in this process is free to do it.

That spares the task a transaction of its own. A loop with a backlog takes nothing this way, so none jumps a queue.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Protocol

from jobrelay.ledger.batch import JobBatch
from jobrelay.ledger.claims import Claim, lease_tasks
from jobrelay.ledger.limits import Rate, take_tokens
from jobrelay.schemas.states import TaskKind

Queue = tuple[TaskKind, str]  # A kind of task, and a provider.


class Taker(Protocol):
    rate: Rate | None

    def reserve(self, wanted: int) -> int:
        """Keep places for up to this many tasks, and say how many."""

    def take(self, claims: Sequence[Claim], reserved: int, *, left_some: bool) -> None:
        """Called once for each `reserve`, with what was committed."""


class Handover:
    def __init__(self, takers: Mapping[Queue, Taker]) -> None:
        self._takers = takers
        self._offers: list[tuple[Taker, int, int, list[Claim]]] = []

    async def lease(self, batch: JobBatch) -> None:
        due: defaultdict[Queue, list[str]] = defaultdict(list)
        for job_id, job in batch.jobs.items():
            for task in job.tasks:
                is_due = task.lease_id is None and task.due_at <= batch.transaction.now
                if is_due and (task.kind != "submit" or job_id in batch.new_inputs):
                    due[task.kind, task.provider].append(job_id)
        for queue, job_ids in sorted(due.items()):  # In one order, since each may lock its account's bucket.
            if taker := self._takers.get(queue):
                count = taker.reserve(len(job_ids))
                claims: list[Claim] = []
                self._offers.append((taker, len(job_ids), count, claims))
                is_probe = False
                if count and taker.rate:
                    grant = await take_tokens(batch.transaction, taker.rate, count)
                    count, is_probe = grant.count, grant.is_probe
                claims += lease_tasks(batch, job_ids[:count], queue[0], batch.new_inputs, is_probe)

    def finish(self, *, committed: bool) -> None:
        """Where the commit's outcome is unknown, the leases run out as a dead worker's do."""
        for taker, offered, reserved, claims in self._offers:
            taker.take(claims if committed else (), reserved, left_some=len(claims) < offered)
