"""An account's limit on creates."""

import math
import time

from jobrelay.sim.faults import Faults


class CreateLimiter:
    """A token bucket that starts full and reads its rate and size from the faults at each call."""

    def __init__(self, faults: Faults) -> None:
        self._faults = faults
        self._tokens = math.inf
        self._filled_at = time.monotonic()

    def take(self) -> float:
        """Take a token and return 0, or return the seconds until there is one."""
        rate = self._faults.creates_per_second
        if rate is None:
            return 0
        now = time.monotonic()
        self._tokens = min(self._faults.create_burst, self._tokens + (now - self._filled_at) * rate)
        self._filled_at = now
        if self._tokens < 1:
            return (1 - self._tokens) / rate
        self._tokens -= 1
        return 0
