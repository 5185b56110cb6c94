"""A leased task as its worker gets it, and the handover, which leases one in the commit that makes it due."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Protocol

from msgspec import Struct, field
from msgspec.structs import replace

from jobrelay.ledger.batch import JobBatch
from jobrelay.ledger.limits import Probe, Rate, take_tokens
from jobrelay.lifecycle.facts import Claimed
from jobrelay.schemas.names import new_id
from jobrelay.schemas.records import JobRecord
from jobrelay.schemas.states import TaskKind
from jobrelay.schemas.text import JsonText


class Claim(Struct, frozen=True, gc=False):
    """`lease_id` is the fencing token: a report that carries a lost one changes nothing."""

    job: JobRecord
    lease_id: str
    input: JsonText | None
    probe: Probe | None
    claimed_at: float = field(default_factory=time.monotonic)
    commit: asyncio.Event | None = None  # Only a task that starts ahead of its lease's commit has this.

    @property
    def job_id(self) -> str:
        return self.job.row.job_id

    async def committed(self) -> None:
        """Wait for this before doing anything that leaves a trace."""
        if self.commit:
            await self.commit.wait()


def lease_tasks(
    batch: JobBatch, job_ids: list[str], kind: TaskKind, inputs: Mapping[str, JsonText | None], probe: Probe | None
) -> list[Claim]:
    """`decide` may settle a task instead of leasing it."""
    claims = []
    for job_id in job_ids:
        lease_id = new_id("lease")
        job = batch.apply(Claimed(job_id, kind, lease_id))
        if any(task.lease_id == lease_id for task in job.tasks):
            claims.append(Claim(job, lease_id, inputs.get(job_id), probe))
    return claims


Queue = tuple[TaskKind, str]  # A kind of task, and a provider.


class LocalLoop(Protocol):
    rate: Rate | None

    def reserve(self, wanted: int) -> int:
        """Keep places for up to this many tasks, and say how many."""

    def take(self, claims: Sequence[Claim], reserved: int, *, left_some: bool) -> None:
        """Called once for each `reserve`, with the tasks to start."""

    def abandon(self, commit: asyncio.Event) -> None:
        """Stop the tasks that were started ahead of this commit."""


class Handover:
    """Spares a task a transaction of its own, when a loop in this process is free to start it.

    A loop with a backlog takes nothing this way, so no task jumps a queue. A copy starts even before the commit, since
    a download changes nothing.
    """

    def __init__(self, local_loops: Mapping[Queue, LocalLoop]) -> None:
        self._local_loops = local_loops
        self._offers: list[tuple[LocalLoop, int, int, list[Claim]]] = []
        self._ahead: list[LocalLoop] = []
        self._commit = asyncio.Event()

    async def lease(self, batch: JobBatch) -> None:
        due: defaultdict[Queue, list[str]] = defaultdict(list)
        for job_id, job in batch.jobs.items():
            for task in job.tasks:
                is_due = task.lease_id is None and task.due_at <= batch.transaction.now
                if is_due and (task.kind != "submit" or job_id in batch.new_inputs):
                    due[task.kind, task.provider].append(job_id)
        for queue, job_ids in sorted(due.items()):  # In one order, since each may lock its account's bucket.
            if loop := self._local_loops.get(queue):
                count = loop.reserve(len(job_ids))
                claims: list[Claim] = []
                self._offers.append((loop, len(job_ids), count, claims))
                probe = None
                if count and loop.rate:
                    grant = await take_tokens(batch.transaction, loop.rate, count)
                    count, probe = grant.count, grant.probe
                    job_ids = [it for it in job_ids if batch.jobs[it].row.quota not in grant.held_quotas]
                claims += lease_tasks(batch, job_ids[:count], queue[0], batch.new_inputs, probe)
                if queue[0] == "copy":
                    self._start_ahead(*self._offers.pop())

    def _start_ahead(self, loop: LocalLoop, offered: int, reserved: int, claims: list[Claim]) -> None:
        self._ahead.append(loop)
        loop.take([replace(it, commit=self._commit) for it in claims], reserved, left_some=len(claims) < offered)

    def finish(self, *, committed: bool) -> None:
        """Where the commit's outcome is unknown, the leases run out as a dead worker's do."""
        for loop, offered, reserved, claims in self._offers:
            loop.take(claims if committed else (), reserved, left_some=len(claims) < offered)
        if committed:
            self._commit.set()
        else:
            for loop in self._ahead:
                loop.abandon(self._commit)
