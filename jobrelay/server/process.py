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
from starlette.types import Receive, Scope, Send

from jobrelay.adapters.base import Adapter
from jobrelay.adapters.registry import open_adapters
from jobrelay.finalizer.writer import FileWriter
from jobrelay.kafka.identity import describe_topics
from jobrelay.kafka.topics import check_topics
from jobrelay.ledger import fit
from jobrelay.ledger.ledger import Ledger
from jobrelay.ledger.migrate import check_migrated
from jobrelay.lifecycle.draft import Policy
from jobrelay.operations.recover import recover
from jobrelay.runtime.loops import DRAIN_SECONDS, Alarm, Loop, pause, repeat, supervise, until_stopped
from jobrelay.schemas.errors import Unavailable
from jobrelay.server.http import Router, listen, serve_http
from jobrelay.server.readiness import Check, Readiness, why_closed
from jobrelay.server.reloading import LOOK_SECONDS, Reload, SettingsWatch
from jobrelay.server.roles import ROLES
from jobrelay.server.wiring import Wiring
from jobrelay.service.stats import Stats
from jobrelay.settings import Settings
from jobrelay.storage.open import open_store
from jobrelay.streams.fit import why_replaced
from jobrelay.streams.processor import Processor
from jobrelay.streams.publisher import Publisher
from jobrelay.streams.revocations import RevocationMirror
from jobrelay.telemetry import metrics
from jobrelay.workers.account import Account

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
CHECK_SECONDS = 2
UNCHECKED_SECONDS = 0.1
COLLECTION_THRESHOLD = 50_000


class Process:
    """Some roles, with the connections that they share. It must be made inside the running event loop."""

    def __init__(self, settings: Settings, roles: Collection[str] = ROLES) -> None:
        self.settings = settings  # As they were at start. The ledger has the current ones.
        self._roles = frozenset(roles)
        self._adapters = open_adapters(settings)
        self.ledger = Ledger(settings, _policies(self._adapters))
        self.store = open_store(settings.storage)
        self._accounts: dict[str, Account] = {}
        self._writer = FileWriter(settings, self.store)
        self._needs_ledger = self._roles != {"receiver"}
        self._wirings: list[Wiring] = []  # The last is the current one, and the others are finishing their work.
        self._unstarted = asyncio.Queue[Wiring]()
        self._cleanup = AsyncExitStack()

    async def __aenter__(self) -> Self:
        for close in (self.store.close, self.ledger.database.close, self._close_wirings):
            self._cleanup.push_async_callback(close)
        if self._needs_ledger:
            await self.ledger.database.open()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._cleanup.aclose()

    async def run(self, listener: socket.socket, stop: asyncio.Event, on_ready: Callable[[], None]) -> None:
        await self._refuse_a_wrong_setup()
        self._wire(self._adapters)
        loops = self._loops(listener)
        # The garbage collector would find little: what exists now stays, and reference counts free most new objects.
        gc.freeze()
        gc.set_threshold(COLLECTION_THRESHOLD)
        # The usual soft limit of 1,024 open files is below what our own limits allow in flight.
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        on_ready()
        # The extra second lets a wiring's own drain run out first, so that it logs which of its loops did not finish.
        await supervise(loops, stop, DRAIN_SECONDS + 1)

    async def check_ledger(self) -> None:
        """Run the publisher alone until it has checked a restarted ledger, which refuses every change till then."""

        async def is_unchecked() -> bool:
            return await why_closed(self.ledger.database) == "unchecked"

        async def watch(stop: asyncio.Event) -> None:
            while not stop.is_set() and await is_unchecked():
                await pause(stop, UNCHECKED_SECONDS)
            stop.set()

        if await is_unchecked():
            publisher = Publisher(self.settings, self.ledger, self._recover)
            await supervise({"publisher": publisher.run, "watch": watch}, asyncio.Event())

    def reload(self, reload: Reload) -> None:
        """Call it once the process is ready. New work has the new settings from here on."""
        reload.report()
        earlier = self.ledger.settings
        if reload.is_refused and reload.settings == earlier:
            return
        try:
            adapters = open_adapters(reload.settings)
            self.ledger.configure(reload.settings, _policies(adapters))
            self._wire(adapters)
        except Exception:
            log.exception("The changed settings cannot be used, and the old ones stay.")
            metrics.settings_refused.set(1)
            self.ledger.configure(earlier, _policies(self._adapters))

    def _wire(self, adapters: dict[str, Adapter]) -> None:
        accounts = {name: Account(adapter, self.ledger) for name, adapter in adapters.items()}
        before, cleanup = dict(self._accounts), AsyncExitStack()
        # All wirings share this, so that a stream that stays open does not go on calling with a revoked token.
        self._accounts.update(accounts)
        try:
            wiring = Wiring(self._roles, self._accounts, self.ledger, self._writer, cleanup)
        except Exception:
            self._cleanup.push_async_callback(cleanup.aclose)
            self._accounts.clear()
            self._accounts.update(before)
            raise
        for earlier in self._wirings:
            earlier.retire()
        self._adapters = adapters
        self._wirings.append(wiring)
        self._unstarted.put_nowait(wiring)
        metrics.start_at_zero(adapters)

    async def _run_wirings(self, stop: asyncio.Event) -> None:
        async def run(wiring: Wiring, earlier: asyncio.Task[None] | None) -> None:
            await wiring.run(stop)
            if earlier:
                await earlier  # Its requests may be using this one's accounts.
            if not stop.is_set() and wiring is not self._wirings[-1]:
                self._wirings.remove(wiring)
                await wiring.close()

        async def start_each() -> None:
            task = None
            while True:
                task = group.create_task(run(await self._unstarted.get(), task))

        try:
            async with asyncio.TaskGroup() as group:
                await until_stopped(start_each(), stop)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _close_wirings(self) -> None:
        for wiring in self._wirings:
            await wiring.close()

    def _checks(self) -> dict[str, Callable[[], Awaitable[None]]]:
        kafka = partial(asyncio.to_thread, check_topics, self.settings, CHECK_SECONDS)
        checks: dict[str, Callable[[], Awaitable[None]]] = {"kafka": kafka, "storage": self.store.check}
        return checks | {"database": partial(check_migrated, self.ledger.database)} if self._needs_ledger else checks

    async def _refuse_a_wrong_setup(self) -> None:
        """Raise for a wrong setup. A server that is merely down stops nothing, so that webhooks are still taken."""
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
        loops["workers"] = self._run_wirings
        api, webhooks = (partial(self._serve, role) if role in roles else None for role in ("api", "receiver"))
        stats = Stats(self.ledger, self.store) if self._needs_ledger else None
        router = Router(api, webhooks, self._readiness(), settings, stats, self._accounts)
        loops["http"] = partial(serve_http, router, listener)
        if "processor" in roles:
            loops["processor"] = self._processor()
        if "publisher" in roles:
            loops["publisher"] = Publisher(settings, self.ledger, self._recover).run
            loops["revocations"] = RevocationMirror(self.ledger.database, settings.kafka).run
        return loops

    def _serve(self, role: str, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        return self._wirings[-1].serve(role, scope, receive, send)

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


def _policies(adapters: dict[str, Adapter]) -> dict[str, Policy]:
    return {name: adapter.policy for name, adapter in adapters.items()}


def bind(settings: Settings, port: int | None) -> tuple[Settings, socket.socket]:
    """Take the port first, so that links name the real one even where 0 was asked for."""
    listener = listen(settings.server.host, settings.server.port if port is None else port)
    server = settings.server.model_copy(update={"port": listener.getsockname()[1]})
    return settings.model_copy(update={"server": server}), listener


def stop_on_signals(numbers: Collection[int] = _STOP_SIGNALS) -> asyncio.Event:
    """The first signal asks for a clean stop. A second one cancels the wait for it."""
    stop, main = asyncio.Event(), asyncio.current_task()

    def on_signal() -> None:
        if stop.is_set() and main:
            main.cancel()
        stop.set()

    for number in numbers:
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
    watch: SettingsWatch, roles: Collection[str], listener: socket.socket, on_ready: Callable[[], None]
) -> None:
    stop = stop_on_signals([it for it in _STOP_SIGNALS if it != watch.reload_signal])
    is_ready = asyncio.Event()

    def announce() -> None:
        is_ready.set()
        on_ready()

    async def follow_settings(process: Process) -> None:
        await is_ready.wait()
        while True:
            await asyncio.sleep(LOOK_SECONDS)
            if reload := await asyncio.to_thread(watch.look):
                process.reload(reload)

    with suppress(asyncio.CancelledError):
        async with Process(watch.current.settings, roles) as process:
            following = asyncio.create_task(until_stopped(follow_settings(process), stop))
            try:
                await process.run(listener, stop, announce)
            finally:
                following.cancel()
