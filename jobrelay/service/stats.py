"""The figures behind `/metrics` and the console's overview."""

import asyncio
import logging
from collections.abc import Awaitable
from contextlib import suppress
from typing import Literal, TypeVar

from jobrelay.kafka.hanging import find_hanging
from jobrelay.kafka.lag import processor_lag
from jobrelay.ledger import budgets, fit
from jobrelay.ledger.ledger import Ledger
from jobrelay.ledger.stats import read_stats
from jobrelay.schemas.errors import JobrelayError, Unavailable
from jobrelay.schemas.stats import BudgetUse, ConsumerLag, HangingTransaction, Snapshot
from jobrelay.storage.base import Store

log = logging.getLogger(__name__)

Figures = TypeVar("Figures")

# This is well inside the ten seconds that Prometheus gives a scrape.
ANSWER_SECONDS = 4


class Stats:
    def __init__(self, ledger: Ledger, store: Store | None = None) -> None:
        self._ledger = ledger
        self._store = store
        self._generation: str | None = None

    async def snapshot(self, tenant: str | None = None) -> Snapshot:
        """Read the figures, for one tenant or for all. A server that fails is listed in `unavailable`."""
        accounts = [name for name, it in self._ledger.settings.providers.items() if not tenant or it.serves(tenant)]
        limits = [] if tenant else budgets.in_settings(self._ledger.settings)
        ledger, of_kafka, store_answers, uses = await asyncio.gather(
            _if_answered("PostgreSQL", read_stats(self._ledger.database, accounts, tenant, ANSWER_SECONDS)),
            _if_answered("Kafka", self._read_kafka(tenant)),
            _if_answered("the store", self._check_store()),
            _if_answered("PostgreSQL", budgets.uses(self._ledger.database, limits)),
        )
        lag, hanging = of_kafka or (None, None)
        unavailable: list[Literal["database", "kafka"]] = [] if ledger else ["database"]
        if lag is None and tenant is None:
            unavailable.append("kafka")
        store_is_up = bool(store_answers) if self._store else None
        return Snapshot(
            ledger=ledger,
            consumer_lag=lag,
            hanging=hanging,
            unavailable=tuple(unavailable),
            store_is_up=store_is_up,
            budgets=tuple(
                BudgetUse(it.scope, it.name, float(it.amount), float(use.used)) for it, use in (uses or {}).items()
            ),
        )

    async def _check_store(self) -> bool:
        if self._store:
            await self._store.check()
        return True

    async def _read_kafka(self, tenant: str | None) -> tuple[ConsumerLag, list[HangingTransaction]] | None:
        if tenant:
            return None
        # While PostgreSQL is down, the lag is that of the last generation seen.
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(ANSWER_SECONDS / 4):
                self._generation = await fit.generation(self._ledger.database)
        settings = self._ledger.settings
        return await asyncio.gather(
            asyncio.to_thread(processor_lag, settings.kafka, self._generation, ANSWER_SECONDS),
            asyncio.to_thread(find_hanging, settings, ANSWER_SECONDS),
        )


async def _if_answered(server: str, reading: Awaitable[Figures]) -> Figures | None:
    try:
        async with asyncio.timeout(ANSWER_SECONDS):
            return await reading
    except (JobrelayError, TimeoutError) as error:
        log.warning("No figures from %s: %s", server, str(error) or f"no answer in {ANSWER_SECONDS} seconds")
        return None
