"""Whether a process's own roles can do their main work."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Mapping

from jobrelay.ledger import fit, outbox
from jobrelay.ledger.database import Database
from jobrelay.schemas.errors import JobrelayError

log = logging.getLogger(__name__)

# It raises if its server fails, and may return a word for any other trouble.
Check = Callable[[], Awaitable[str | None]]

_LEDGER = {"database", "publisher"}
NEEDS = {
    "api": _LEDGER,
    "receiver": {"kafka"},
    "submitter": _LEDGER,
    "poller": {*_LEDGER, "kafka"},
    "processor": {*_LEDGER, "kafka"},
    "finalizer": {*_LEDGER, "storage"},
    "publisher": {*_LEDGER, "kafka"},
    "notifier": _LEDGER,
    "sweeper": {*_LEDGER, "storage"},
}
_SERVING = {"api", "receiver"}
# A server that is not needed must not make the probe time out. After this long, its last verdict is shown.
UNNEEDED_SECONDS = 0.25
# A server that keeps its connections open and says nothing counts as failing after this long.
NEEDED_SECONDS = 5


class Readiness:
    def __init__(self, roles: Collection[str], checks: Mapping[str, Check]) -> None:
        # A load balancer acts on the answer. So where a process takes requests, only the roles that take them count.
        self._needed = {name for role in _SERVING.intersection(roles) or roles for name in NEEDS[role]}
        self._checks = checks
        self._verdicts = dict.fromkeys(checks, "unknown")
        self._running: dict[str, asyncio.Task[None]] = {}

    async def __call__(self) -> tuple[bool, dict[str, str]]:
        """Whether the process is ready, and each check's verdict. Probes share a check that is under way."""
        for name in self._checks:
            if name not in self._running or self._running[name].done():
                self._running[name] = asyncio.create_task(self._run(name))
        running = dict(self._running)
        await asyncio.wait(running.values(), timeout=UNNEEDED_SECONDS)
        await asyncio.wait([running[name] for name in self._needed], timeout=NEEDED_SECONDS)
        for name in self._needed:
            if running[name].done():
                running[name].result()  # An error that the check did not expect must not leave an old verdict standing.
            else:
                self._verdicts[name] = "failing"
        return all(self._verdicts[name] == "ok" for name in self._needed), dict(self._verdicts)

    async def _run(self, name: str) -> None:
        try:
            self._verdicts[name] = await self._checks[name]() or "ok"
        except JobrelayError as error:
            log.warning("The %s check fails: %s", name, error)
            self._verdicts[name] = "failing"


async def why_closed(database: Database) -> str | None:
    """A ledger takes no change while it is halted, or until the publisher has checked it on this server."""
    if await outbox.halted(database):
        return "halted"
    return None if (await fit.standing(database)).is_checked else "unchecked"
