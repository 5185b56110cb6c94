"""Wires roles into one process, and runs them until it is told to stop."""

import asyncio
import gc
import logging
import resource
import signal
import socket
from collections.abc import Awaitable, Callable, Collection, Coroutine
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any, Self, TypeVar

import uvloop

from jobrelay.adapters.registry import open_adapters
from jobrelay.api.facade.services import FacadeServices
from jobrelay.finalizer.writer import FileWriter
from jobrelay.kafka.identity import describe_topics
from jobrelay.kafka.topics import check_topics
from jobrelay.ledger import fit
from jobrelay.ledger.ledger import Ledger
from jobrelay.ledger.migrate import check_migrated
from jobrelay.operations.orphans import search_if_due
from jobrelay.operations.recover import recover
from jobrelay.runtime.loops import Alarm, Loop, despite_outages, repeat, supervise, until_stopped
from jobrelay.schemas.errors import Unavailable
from jobrelay.server.account_loops import AccountLoops
from jobrelay.server.http import Router, caller_interfaces, listen, serve_http
from jobrelay.server.readiness import Check, Readiness, why_closed
from jobrelay.server.roles import ROLES
from jobrelay.service.stats import Stats
from jobrelay.settings import Settings
from jobrelay.storage.open import open_store
from jobrelay.streams.fit import why_replaced
from jobrelay.streams.intake import Intake
from jobrelay.streams.processor import Processor
from jobrelay.streams.publisher import Publisher
from jobrelay.streams.receiver import Receiver
from jobrelay.streams.revocations import RevocationMirror
from jobrelay.workers.account import Account
from jobrelay.workers.sweeper import Housekeeper

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
CHECK_SECONDS = 2
COLLECTION_THRESHOLD = 50_000


class Process:
    """Make it inside the running loop."""

    def __init__(self, settings: Settings, roles: Collection[str] = ROLES) -> None:
        self.settings = settings
        self._roles = frozenset(roles)
        self._adapters = open_adapters(settings)
        self.ledger = Ledger(settings, {name: adapter.policy for name, adapter in self._adapters.items()})
        self.store = open_store(settings.storage)
        self._accounts = {name: Account(adapter, self.ledger) for name, adapter in self._adapters.items()}
        self._writer = FileWriter(settings, self.store)
        self._needs_ledger = self._roles != {"receiver"}
        self._cleanup = AsyncExitStack()

    async def __aenter__(self) -> Self:
        for close in (self.store.close, self.ledger.database.close, *(it.close for it in self._adapters.values())):
            self._cleanup.push_async_callback(close)
        if self._needs_ledger:
            await self.ledger.database.open()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._cleanup.aclose()

    async def run(self, listener: socket.socket, stop: asyncio.Event, on_ready: Callable[[], None]) -> None:
        await self._refuse_a_wrong_setup()
        loops = self._loops(listener)
        # What exists now lives for good, and young objects die by their counts: collections would be waste.
        gc.freeze()
        gc.set_threshold(COLLECTION_THRESHOLD)
        # The usual soft limit of 1,024 open files is below what our own limits allow in flight.
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        on_ready()
        await supervise(loops, stop)

    def _checks(self) -> dict[str, Callable[[], Awaitable[None]]]:
        kafka = partial(asyncio.to_thread, check_topics, self.settings, CHECK_SECONDS)
        checks: dict[str, Callable[[], Awaitable[None]]] = {"kafka": kafka, "storage": self.store.check}
        return checks | {"database": partial(check_migrated, self.ledger.database)} if self._needs_ledger else checks

    async def _refuse_a_wrong_setup(self) -> None:
        """A server that is down is waited for: the receiver must take webhooks while the database is away."""
        for ending in await asyncio.gather(*(check() for check in self._checks().values()), return_exceptions=True):
            if isinstance(ending, Unavailable):
                log.warning("Starting all the same. %s", ending)
            elif ending:
                raise ending

    def _readiness(self) -> Readiness:
        checks: dict[str, Check] = {**self._checks()}
        if self._needs_ledger:
            checks |= {"kafka": self._check_kafka, "publisher": partial(why_closed, self.ledger.database)}
        return Readiness(self._roles, checks)

    async def _check_kafka(self) -> str | None:
        """The publisher halts within seconds of a topic's replacement. This shows it at once, and with no publisher."""
        await self._checks()["kafka"]()
        topics = await asyncio.to_thread(describe_topics, self.settings, CHECK_SECONDS)
        with suppress(Unavailable, TimeoutError):  # PostgreSQL has a check of its own.
            async with asyncio.timeout(CHECK_SECONDS):
                return "replaced" if await why_replaced(self.ledger.database, self.settings, topics) else None
        return None

    def _loops(self, listener: socket.socket) -> dict[str, Loop]:
        settings, roles = self.settings, self._roles
        loops: dict[str, Loop] = {"signals": self.ledger.signals.run} if self._needs_ledger else {}
        api = webhooks = intake = None
        if roles & {"receiver", "poller"}:
            intake = Intake(settings, self.store, self._adapters)
            self._cleanup.push_async_callback(intake.close)
        if intake and "receiver" in roles:
            webhooks = Receiver(settings, self._adapters, intake)
            loops["signing secrets"] = self._fetch_signing_secrets
        services = FacadeServices(settings, self.ledger, self._writer, self._accounts)
        if roles & {"api", "submitter"}:
            loops["waiter"] = services.waiter.run
        if "api" in roles:
            api = caller_interfaces(services)
        stats = Stats(self.ledger, self.store) if self._needs_ledger else None
        loops["http"] = partial(serve_http, Router(api, webhooks, self._readiness(), settings, stats), listener)
        if "processor" in roles:
            loops["processor"] = self._processor()
        if "publisher" in roles:
            loops["publisher"] = Publisher(settings, self.ledger, self._recover).run
            loops["revocations"] = RevocationMirror(self.ledger.database, settings.kafka).run
        if "submitter" in roles:
            loops["lost jobs"] = self._search_for_orphans
        if "sweeper" in roles:
            loops["retention"] = Housekeeper(self.ledger, self.store).run
        account_loops = AccountLoops(services, self.ledger, self._writer, intake)
        self._cleanup.push_async_callback(account_loops.close)
        return loops | account_loops.loops(roles, self._accounts.values())

    def _processor(self) -> Loop:
        # Faust takes a third of a second to import, which other roles need not pay.
        from jobrelay.streams.faust_agent import consume

        async def run(stop: asyncio.Event) -> None:
            async def step() -> float:
                processor = Processor(self.ledger, await fit.generation(self.ledger.database))
                await processor.check_for_gaps()
                leave, outdated = asyncio.Event(), asyncio.create_task(processor.until_outdated(stop))
                outdated.add_done_callback(lambda _: leave.set())
                try:
                    await consume(self.settings.kafka, processor.group, processor.process, leave)
                finally:
                    outdated.cancel()
                return 0

            await repeat("The processor", step, Alarm(), stop, endless=True)

        return run

    def _recover(self, by: str) -> Awaitable[object]:
        return recover(self.ledger, self.store, self._adapters, by)

    async def _search_for_orphans(self, stop: asyncio.Event) -> None:
        step = partial(search_if_due, self.ledger, self._accounts.values())
        await repeat("The search for lost jobs", step, Alarm(), stop, endless=True)

    async def _fetch_signing_secrets(self, stop: asyncio.Event) -> None:
        if self.settings.public_url:
            fetches = [despite_outages("The receiver", it.prepare_to_verify) for it in self._adapters.values()]
            await until_stopped(asyncio.gather(*fetches), stop)
        await stop.wait()


def bind(settings: Settings, port: int | None) -> tuple[Settings, socket.socket]:
    """Take the port first, so that links name the real one even where 0 was asked for."""
    listener = listen(settings.server.host, settings.server.port if port is None else port)
    server = settings.server.model_copy(update={"port": listener.getsockname()[1]})
    return settings.model_copy(update={"server": server}), listener


def stop_on_signals() -> asyncio.Event:
    """The first signal asks for a clean stop. A second one cancels the wait for it."""
    stop, main = asyncio.Event(), asyncio.current_task()

    def on_signal() -> None:
        if stop.is_set() and main:
            main.cancel()
        stop.set()

    for number in _STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, on_signal)
    return stop


def run_to_end(main: Coroutine[Any, Any, Result]) -> Result:
    """Unlike `asyncio.run`, it does not wait for leftover tasks: Faust's can ignore their cancellation."""
    loop = uvloop.new_event_loop()
    asyncio.set_event_loop(loop)
    try:
        return loop.run_until_complete(main)
    finally:
        loop.set_exception_handler(lambda *_: None)
        for number in _STOP_SIGNALS:
            loop.remove_signal_handler(number)


async def run_roles(
    settings: Settings, roles: Collection[str], listener: socket.socket, on_ready: Callable[[], None]
) -> None:
    stop = stop_on_signals()
    with suppress(asyncio.CancelledError):
        async with Process(settings, roles) as process:
            await process.run(listener, stop, on_ready)
