"""Waits for the earlier job that a chained job names in `after`."""

from collections.abc import Awaitable, Callable

from jobrelay.ledger.claims import Claim
from jobrelay.lifecycle.facts import EarlierJobSeen, Report
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.records import JobRecord

WAIT_SECONDS = 30
# This is below the lease loop's capacity, so that jobs whose earlier job has ended always find room. Beyond it, a job
# checks once and backs off.
WAITING_MAX = 400


class Follower:
    def __init__(
        self, load: Callable[[str], Awaitable[JobRecord]], wait: Callable[[str, float], Awaitable[None]]
    ) -> None:
        self._load = load
        self._wait = wait
        self._waiting = 0

    async def follow(self, claim: Claim) -> Report:
        earlier_id, waited = claim.job.row.after or "", self._waiting < WAITING_MAX
        if waited:
            self._waiting += 1
            try:
                await self._wait(earlier_id, WAIT_SECONDS)
            finally:
                self._waiting -= 1
        try:
            earlier = (await self._load(earlier_id)).row
        except Refusal:
            return EarlierJobSeen(claim.job_id, claim.lease_id, None, waited)
        return EarlierJobSeen(claim.job_id, claim.lease_id, None if earlier.erased_at else earlier.state, waited)
