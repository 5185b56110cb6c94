"""Searches a provider's list for jobs that others created and no webhook told us of.

Each one found goes into the log as a poll, and is adopted from there like a webhook's. So one that may be an uncertain
create of ours waits until that create is settled, and finding one twice does no harm.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable
from datetime import datetime, timedelta
from typing import Literal

from msgspec.structs import replace

from jobrelay.adapters.addresses import Addresses
from jobrelay.adapters.types import ProviderJob, Record
from jobrelay.ledger import list_positions, recovery
from jobrelay.ledger.ledger import Ledger
from jobrelay.net.http import CallFailed
from jobrelay.net.tokens import token_in
from jobrelay.runtime.loops import Alarm, repeat
from jobrelay.schemas.identity import UNKNOWN_MODEL
from jobrelay.schemas.names import read_reference
from jobrelay.schemas.observation import Adoption
from jobrelay.streams.intake import Intake, new_event
from jobrelay.workers.account import Account
from jobrelay.workers.search import Searcher, unclaimed

log = logging.getLogger(__name__)

Verdict = Literal["found", "known", "elsewhere", "expired", "unreadable"]

# Each search begins this long before the last one ended, for a list that lags or a provider's clock that is behind.
OVERLAP = timedelta(minutes=5)
# One request for a list covers this much, so that its pages stay within their limit.
WINDOW = timedelta(hours=4)
READS_AT_ONCE = 20


def why_not_listed(account: Account, *, takes_all: bool) -> str | None:
    adapter = account.adapter
    if adapter.account.adopt_into is None:
        return f"providers.{account.name}.adopt_into is not set."
    if not (takes_all or adapter.traits.shows_webhook_url):
        return f"{adapter.title} does not show which webhook URL a job has, so only all of its jobs can be taken."
    return None


class Reconciler:
    def __init__(
        self,
        ledger: Ledger,
        account: Account,
        intake: Intake | None,
        *,
        takes_all: bool,
        takes_expired: bool = True,
    ) -> None:
        """Without an `intake`, it only counts."""
        self._ledger = ledger
        self._account = account
        self._intake = intake
        self._takes_all = takes_all
        self._takes_expired = takes_expired
        self._addresses = Addresses(ledger.settings, account.adapter)
        self._searcher = Searcher(account, ledger.database)
        self._reads = asyncio.Semaphore(READS_AT_ONCE)
        self._judged: set[str] = set()  # These were in the last search, and need no second read in the overlap.

    async def run(self, stop: asyncio.Event) -> None:
        await repeat(f"The search of {self._account.name}'s list", self.run_once, Alarm(), stop, endless=True)

    async def run_once(self) -> float:
        database, name = self._ledger.database, self._account.name
        interval = timedelta(seconds=self._ledger.settings.timing.reconcile_seconds)
        if claimed := await list_positions.claim(database, name, interval):
            # The newest jobs are left to their webhooks.
            since, until = claimed[0] - OVERLAP, claimed[1] - interval
            try:
                counts = await self.search(since, until)
            except CallFailed as failure:
                log.warning("The list of %s cannot be searched for lost webhooks: %s", name, failure)
            else:
                if counts["found"]:
                    log.info("Jobs that the list of %s shows, and no webhook did: %d.", name, counts["found"])
                # A job that cannot be read is tried again, but it holds the position back only so far.
                await list_positions.move(database, name, until - WINDOW if counts["unreadable"] else until)
        return interval.total_seconds() / 4

    async def lists(self) -> dict[str, str]:
        """Each list that is known to exist, and a model under which its jobs can be read."""
        adapter = self._account.adapter
        models = list(adapter.traits.models_of_lists)
        if not models:
            recent = await recovery.recent_models(self._ledger.database, self._account.name)
            models = [it for it in (*recent, adapter.account.default_model) if it and it != UNKNOWN_MODEL]
        return self._searcher.lists_of(models)

    async def search(
        self, since: datetime, until: datetime, on_page: Callable[[int], None] = lambda _: None
    ) -> Counter[Verdict]:
        counts, judged = Counter[Verdict](), set[str]()
        async for model, page in self._pages(since, until):
            unknown = await unclaimed(self._ledger.database, self._account.name, page)
            counts["known"] += len(page) - len(unknown)
            ids = {listed.observation.provider_job_id: listed for listed in unknown}
            new = {it: listed for it, listed in ids.items() if it not in self._judged and it not in judged}
            verdicts = dict(
                zip(new, await asyncio.gather(*(self._take(model, it) for it in new.values())), strict=True)
            )
            counts.update(verdicts.values())
            judged |= {it for it in ids if verdicts.get(it) != "unreadable"}
            on_page(len(page))
        self._judged = judged
        return counts

    async def _pages(self, since: datetime, until: datetime) -> AsyncIterator[tuple[str, list[Record]]]:
        """The newest come first, since their files can still be saved."""
        lists = await self.lists()
        while until > since:
            start = max(since, until - WINDOW)
            for where, model in lists.items():
                async for page in self._searcher.pages(where, start, until):
                    # Not every provider filters its list by time.
                    yield model, [it for it in page if it.created_at is None or start <= it.created_at < until]
            until = start

    async def _take(self, model: str, listed: Record) -> Verdict:
        if listed.webhook_url and (verdict := self._why_not(listed)):
            return verdict
        # A list may leave out the webhook URL and the output.
        try:
            async with self._reads:
                record = await self._account.read(ProviderJob(listed.observation.provider_job_id, model))
        except CallFailed as failure:
            log.warning("%s is listed, but cannot be read: %s", listed.observation.provider_job_id, failure)
            return "unreadable"
        record = replace(record, webhook_url=record.webhook_url or listed.webhook_url)
        if verdict := self._why_not(record):
            return verdict
        if record.observation.output_removed and not self._takes_expired:
            return "expired"
        if self._intake:
            event = new_event(self._account.name, "poll")
            event.foreign = record.webhook_url is not None
            event.adoption = self._addresses.adoption(record.webhook_url or "", record)
            if record.observation.model is None:
                event.adoption = replace(event.adoption or Adoption(), model=model)
            await self._intake.publish(event, record)
        return "found"

    def _why_not(self, record: Record) -> Verdict | None:
        """A job that names a create is left to the lookup of whichever installation sent it."""
        if token_in(record.webhook_url) or read_reference(record.reference or ""):
            return "known"
        return None if self._takes_all or self._addresses.leads_here(record.webhook_url or "") else "elsewhere"
