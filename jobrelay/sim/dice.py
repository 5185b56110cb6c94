"""Decides where faults strike."""

import asyncio
import time
from collections import Counter
from hashlib import blake2b

from jobrelay.sim.faults import CallKind, Faults


class Dice:
    """A draw is a hash of the seed, the fault and the occasion, so no draw depends on an earlier one."""

    def __init__(self, faults: Faults, seed: int) -> None:
        self.faults = faults
        self.injected: Counter[str] = Counter()
        self._seed = seed
        self._tries: Counter[str] = Counter()
        self._struck_at: dict[tuple[str, str], float] = {}

    def occasion(self, request: bytes) -> str:
        """Name a request by its content and by how often it has come, so that a retry draws afresh."""
        digest = blake2b(request, digest_size=8).hexdigest()
        self._tries[digest] += 1
        return f"{digest}/{self._tries[digest]}"

    def strikes(self, fault: str, occasion: str) -> bool:
        chance = getattr(self.faults, fault)
        if not chance:
            return False
        draw = blake2b(f"{self._seed}/{fault}/{occasion}".encode(), digest_size=4).digest()
        if int.from_bytes(draw) >= chance * 2**32:
            return False
        self.injected[fault] += 1
        return True

    def is_missing(self, fault: str, occasion: str) -> bool:
        """A fault that lasts `missing_seconds` from the first request, so that a slow client meets it too."""
        if (fault, occasion) not in self._struck_at:
            if not self.strikes(fault, occasion):
                return False
            self._struck_at[fault, occasion] = time.monotonic()
        return time.monotonic() - self._struck_at[fault, occasion] < self.faults.missing_seconds

    def next_failure(self, kind: CallKind) -> int | None:
        statuses = self.faults.fail_next.get(kind)
        if not statuses:
            return None
        self.injected["fail_next"] += 1
        return statuses.pop(0)

    async def until_lifted(self, fault: str) -> None:
        # Nothing signals a change of a fault, so a hanging request polls for it.
        while getattr(self.faults, fault):
            await asyncio.sleep(0.02)
