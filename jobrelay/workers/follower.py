"""Waits for the earlier jobs, or the group, that a chained job names in `after`."""

import asyncio
from collections.abc import Awaitable, Callable

from jobrelay.ledger import groups
from jobrelay.ledger.claims import Claim
from jobrelay.ledger.database import Database
from jobrelay.lifecycle.facts import EarlierJobSeen, Report
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.groups import group_key
from jobrelay.schemas.records import JobRecord, JobRow
from jobrelay.schemas.requests import EARLIER_JOBS_MAX
from jobrelay.schemas.states import State, is_end

WAIT_SECONDS = 30
# This is below the lease loop's capacity, so that jobs whose earlier job has ended always find room. Beyond it, a job
# checks once and backs off.
WAITING_MAX = 400

States = dict[str, State | None]  # By a job's id or a group's key. An erased job has no state.


class Follower:
    def __init__(
        self,
        database: Database,
        load: Callable[[str], Awaitable[JobRecord]],
        wait: Callable[[str, float], Awaitable[None]],
    ) -> None:
        self._database = database
        self._load = load
        self._wait = wait
        self._waiting = 0

    async def follow(self, claim: Claim) -> Report:
        row, waited = claim.job.row, self._waiting < WAITING_MAX
        self._waiting += waited
        try:
            states = await self._states(row)
            name, state = _deciding(states)
            if waited and state and not is_end(state):
                await self._wait(name, WAIT_SECONDS)
                states = await self._states(row)
                name, state = _deciding(states)
        finally:
            self._waiting -= waited
        results = tuple(states) if state == "completed" and len(states) <= EARLIER_JOBS_MAX else None
        return EarlierJobSeen(claim.job_id, claim.lease_id, state, waited, name, results)

    async def _states(self, row: JobRow) -> States:
        after = row.after_all
        if after is None or after.group is None:
            return dict(zip(row.earlier_ids, await asyncio.gather(*map(self._state, row.earlier_ids)), strict=True))
        closed = await groups.closing(self._database, row.tenant, after.group)
        if closed is None or closed.ended_at is None:
            return {group_key(row.tenant, after.group): "running"}
        states = await groups.last_tries(self._database, row.tenant, after.group)
        usable: States = {it: state for it, state in states.items() if state not in (None, "failed", "canceled")}
        return (usable or states) if after.allow_failures else states

    async def _state(self, job_id: str) -> State | None:
        try:
            earlier = (await self._load(job_id)).row
        except Refusal:
            return None
        return None if earlier.erased_at else earlier.state


def _deciding(states: States) -> tuple[str, State | None]:
    """The first that cannot complete, or else the last that is open."""
    unfinished = [pair for pair in states.items() if pair[1] != "completed"]
    lost = (pair for pair in unfinished if pair[1] is None or is_end(pair[1]))
    return next(lost, unfinished[-1] if unfinished else ("", "completed"))
