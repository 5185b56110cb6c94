"""Gives each create without a key one: a new key, or that of the identical create whose caller had no answer.

From there on it is a create like any other, and one key buys one job. All of a process's requests share a transaction,
which also reports how earlier ones ended. While any is open the reports go on, so that silence means death.
"""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from jobrelay.api.facade.takeover import predecessor
from jobrelay.ledger import facade
from jobrelay.ledger.database import Deadlock
from jobrelay.ledger.facade import KeylessCreate, KeylessEnd
from jobrelay.ledger.ledger import Ledger
from jobrelay.runtime.batching import CALLER_GAP_SECONDS, Pacer
from jobrelay.runtime.loops import Alarm
from jobrelay.schemas.names import new_id

log = logging.getLogger(__name__)

REPORT_SECONDS = 0.2
ASK_AGAIN_SECONDS = 0.05
FORGET_SECONDS = 1
# A retry waits this long at most to learn of a death, which is well within the SDKs' timeouts.
SILENCE_SECONDS_MAX = 10


@dataclass(eq=False)
class Ticket:
    """One request. Its `key` comes once it is known whether the request is a retry."""

    tenant: str
    fingerprint: str
    retries: int
    request_id: str = field(default_factory=lambda: new_id("keyless"))
    key: asyncio.Future[str] = field(default_factory=asyncio.Future)
    is_answered: bool = False
    arrived_at: datetime | None = None  # On the database's clock.
    written_key: str | None = None  # Set before the commit, which may happen although it seems to fail.


class KeylessCreates:
    def __init__(self, ledger: Ledger) -> None:
        self._database = ledger.database
        self._silence_max = timedelta(seconds=min(ledger.settings.timing.lease_seconds, SILENCE_SECONDS_MAX))
        self._process_id = new_id("process")
        self._open = 0
        self._asking: list[Ticket] = []
        self._ends: list[KeylessEnd] = []
        self._next_report = asyncio.Event()
        self._forget_at = 0.0
        self._alarm = Alarm()
        self._pacer = Pacer(items_per_job=2, gap_seconds_max=CALLER_GAP_SECONDS)
        self._running: asyncio.Task[None] | None = None

    @contextmanager
    def ticket(self, tenant: str, fingerprint: str, retries: int) -> Iterator[Ticket]:
        """Unless the ticket is marked as answered by the end, the next identical request takes its key."""
        ticket = Ticket(tenant, fingerprint, retries)
        self._asking.append(ticket)
        self._open += 1
        self._wake()
        try:
            yield ticket
        finally:
            ticket.key.cancel()
            self._open -= 1
            self._end(ticket)

    async def reported(self) -> None:
        """Lets a process that is stopping record its last answers, or they would look like a dead one's."""
        if self._ends:
            await self._next_report.wait()

    def _end(self, ticket: Ticket) -> None:
        if ticket.written_key:
            self._ends.append(
                KeylessEnd(ticket.written_key, ticket.request_id, "answered" if ticket.is_answered else "left")
            )
            self._wake()

    def _wake(self) -> None:
        self._alarm.ring()
        if self._running is None or self._running.done():
            self._running = asyncio.create_task(self._run())

    async def _run(self) -> None:
        while self._open or self._ends:
            await self._alarm.wait(ASK_AGAIN_SECONDS if self._asking else REPORT_SECONDS)
            await self._pacer.wait()
            asking, self._asking = [ticket for ticket in self._asking if not ticket.key.done()], []
            self._pacer.count(len(asking) + len(self._ends))
            report, self._next_report = self._next_report, asyncio.Event()
            try:
                keys = await self._exchange(asking)
            except Deadlock:
                keys = {}
            except Exception as error:
                log.warning("Creates without a key cannot be recorded: %s", error)
                keys = {}
                for ticket in asking:
                    if not ticket.key.done():
                        ticket.key.set_exception(error)
            finally:
                report.set()
            for ticket, key in keys.items():
                if not ticket.key.done():
                    ticket.key.set_result(key)
            self._asking[:0] = [ticket for ticket in asking if not ticket.key.done()]

    async def _exchange(self, asking: list[Ticket]) -> dict[Ticket, str]:
        keys: dict[Ticket, str] = {}
        opened: dict[str, KeylessCreate] = {}
        async with self._database.transaction() as transaction:
            found = await facade.lock_keyless(transaction, [(it.fingerprint, it.retries > 0) for it in asking])
            for ticket in asking:
                if create := self._open_for(ticket, found[ticket.fingerprint], transaction.now):
                    keys[ticket] = ticket.written_key = create.request_key
                    opened[create.request_key] = create
            # Taken after the transaction began, so that the report is complete up to its time.
            ends = self._ends.copy()
            facade.report_keyless(transaction, self._process_id, ends, list(opened.values()))
            if time.monotonic() >= self._forget_at:
                self._forget_at = time.monotonic() + FORGET_SECONDS
                facade.forget_keyless(transaction)
        del self._ends[: len(ends)]
        if ends and len(keys) < len(asking):
            self._alarm.ring()  # Those that must wait may be waiting for just these ends.
        return keys

    def _open_for(self, ticket: Ticket, earlier: list[KeylessCreate], now: datetime) -> KeylessCreate | None:
        """The ticket's row, which also takes its place in `earlier`. None if it must wait, or its caller has left."""
        ticket.arrived_at = ticket.arrived_at or now
        taken = predecessor(earlier, ticket.retries, ticket.arrived_at, now, self._silence_max)
        if isinstance(taken, str) or ticket.key.done():
            return None
        if taken:
            earlier.remove(taken)
        earlier.append(
            KeylessCreate(
                request_key=taken.request_key if taken else ticket.request_id,
                tenant=ticket.tenant,
                fingerprint=ticket.fingerprint,
                request_id=ticket.request_id,
                process_id=self._process_id,
                retries=ticket.retries,
                state="open",
                begun_at=taken.begun_at if taken else now,
                changed_at=now,
                reported_at=now,
                has_job=bool(taken and taken.has_job),
            )
        )
        return earlier[-1]
