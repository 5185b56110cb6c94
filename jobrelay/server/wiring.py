"""All of a process that is made from one version of the settings: adapters, routes' handlers and workers' loops.

A reload makes a new wiring beside the old one, as a rolling deployment makes a new process. The old one takes no new
work, finishes its calls, copies and requests however long they take, and is then closed. So no call is cut off, and
none sees its token or its hosts change under it.
"""

import asyncio
from collections.abc import Collection, Mapping
from contextlib import AsyncExitStack
from functools import partial

from starlette.types import ASGIApp, Receive, Scope, Send

from jobrelay.api.facade.services import FacadeServices
from jobrelay.finalizer.writer import FileWriter
from jobrelay.ledger.ledger import Ledger
from jobrelay.operations.orphans import search_if_due
from jobrelay.runtime.loops import Alarm, Loop, despite_outages, repeat, supervise, until_stopped
from jobrelay.server.account_loops import AccountLoops
from jobrelay.server.http import caller_interfaces
from jobrelay.streams.intake import Intake
from jobrelay.streams.receiver import Receiver
from jobrelay.workers.account import Account
from jobrelay.workers.sweeper import Housekeeper


class Wiring:
    def __init__(
        self,
        roles: Collection[str],
        accounts: Mapping[str, Account],
        ledger: Ledger,
        writer: FileWriter,
        cleanup: AsyncExitStack,
    ) -> None:
        """`cleanup` gains all that must be closed, even if this raises halfway."""
        settings = ledger.settings
        adapters = self._adapters = {name: account.adapter for name, account in accounts.items()}
        self._cleanup = cleanup
        self._retired, self._ended = asyncio.Event(), asyncio.Event()
        self._apps: dict[str, ASGIApp] = {}
        # These loops claim work, and stop doing so at a reload.
        work: dict[str, Loop] = {}
        # These serve the work and the requests, and so outlast them.
        self._loops: dict[str, Loop] = {}

        for adapter in adapters.values():
            self._cleanup.push_async_callback(adapter.close)
        intake = None
        if "receiver" in roles or "poller" in roles:
            intake = Intake(settings, writer.store, adapters)
            self._cleanup.push_async_callback(intake.close)
        if intake and "receiver" in roles:
            self._apps["receiver"] = Receiver(settings, adapters, intake)
            if settings.public_url:
                work["signing secrets"] = self._fetch_signing_secrets
        services = FacadeServices(settings, ledger, writer, accounts)
        if "api" in roles or "submitter" in roles:
            self._loops["waiter"] = services.waiter.run
        if "api" in roles:
            self._apps["api"] = caller_interfaces(services)
        if "submitter" in roles:
            search = partial(search_if_due, ledger, list(accounts.values()))
            work["lost jobs"] = partial(repeat, "The search for lost jobs", search, Alarm(), endless=True)
        if "sweeper" in roles:
            work["retention"] = Housekeeper(ledger, writer.store).run
        account_loops = AccountLoops(services, ledger, writer, intake)
        self._cleanup.push_async_callback(account_loops.close)
        work |= account_loops.loops(roles, accounts.values())

        self._loops |= {name: partial(self._work, loop) for name, loop in work.items()}
        self._under_way = len(work)  # Requests count too.

    async def serve(self, role: str, scope: Scope, receive: Receive, send: Send) -> None:
        self._under_way += 1
        try:
            await self._apps[role](scope, receive, send)
        finally:
            self._finish_one()

    async def run(self, stop: asyncio.Event) -> None:
        """Run until `stop`, or until it is retired and has nothing under way."""
        links = [_pass_on(stop, self._ended), _pass_on(self._ended, self._retired)]
        try:
            await supervise(self._loops, self._ended)
        finally:
            for link in links:
                link.cancel()

    def retire(self) -> None:
        self._retired.set()
        self._end_if_idle()

    async def close(self) -> None:
        await self._cleanup.aclose()

    async def _work(self, loop: Loop, ended: asyncio.Event) -> None:
        await loop(self._retired)
        if self._retired.is_set():
            self._finish_one()
            await ended.wait()

    def _finish_one(self) -> None:
        self._under_way -= 1
        self._end_if_idle()

    def _end_if_idle(self) -> None:
        if not self._under_way and self._retired.is_set():
            self._ended.set()

    async def _fetch_signing_secrets(self, stop: asyncio.Event) -> None:
        fetches = [despite_outages("The receiver", it.prepare_to_verify) for it in self._adapters.values()]
        await until_stopped(asyncio.gather(*fetches), stop)
        await stop.wait()


def _pass_on(event: asyncio.Event, to: asyncio.Event) -> asyncio.Task[bool]:
    waiting = asyncio.create_task(event.wait())
    waiting.add_done_callback(lambda _: to.set())
    return waiting
