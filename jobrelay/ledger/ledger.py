"""Where every change to a job enters the ledger.

Concurrent callers share a transaction, and each is answered only after its commit. One caller's bad data fails no
other: the batch is halved until that caller stands alone.
"""

from collections.abc import AsyncIterator, Awaitable, Mapping
from contextlib import asynccontextmanager
from functools import partial

from msgspec.structs import replace

from jobrelay.ledger import actions, admission, budgets
from jobrelay.ledger.batch import JobBatch
from jobrelay.ledger.claims import Handover, LocalLoop, Queue
from jobrelay.ledger.creation import Created, NewJob, create_jobs, key_of
from jobrelay.ledger.database import Database, isolating_bad_data
from jobrelay.ledger.signals import Signals
from jobrelay.lifecycle.draft import Policy
from jobrelay.lifecycle.facts import CreateAccepted, Fact
from jobrelay.lifecycle.pricing import PriceList, quoted
from jobrelay.lifecycle.run_times import Outlook
from jobrelay.runtime.batching import CALLER_GAP_SECONDS, Batcher, Pacer
from jobrelay.runtime.loops import watched
from jobrelay.schemas.actions import Action
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.records import JobRecord
from jobrelay.settings import Settings


def no_such_job(job_id: str) -> Refusal:
    return Refusal(404, "job_not_found", f"There is no job {job_id[:80]}.")


class Ledger:
    def __init__(self, settings: Settings, policies: Mapping[str, Policy]) -> None:
        self.database = Database(settings)
        self.signals = Signals(self.database)
        self.local_loops: dict[Queue, LocalLoop] = {}
        self.writer = ""  # A recovery works on a copy that has its own name here.
        self.configure(settings, policies)
        self._facts = Batcher[tuple[Fact, Action | None], JobRecord](
            partial(isolating_bad_data, self._apply), pacer=Pacer(items_per_job=2)
        )
        self._creates = Batcher[NewJob, Created](
            partial(isolating_bad_data, self._create), pacer=Pacer(gap_seconds_max=CALLER_GAP_SECONDS)
        )

    def configure(self, settings: Settings, policies: Mapping[str, Policy]) -> None:
        """Take reloaded settings. A job keeps the prices and the targets that it was created with."""
        self.settings = settings
        self._policies = policies
        # A job outlives its account's settings, and can still be canceled or get a late event.
        self._orphan_policy = Policy(
            settings.timing, 86_400, has_webhooks=False, prices=PriceList(settings.currency), tenants=settings.tenants
        )
        self._has_prices = any(account.prices for account in settings.providers.values())
        self._budgets = budgets.in_settings(settings)

    def create(self, job: NewJob) -> Awaitable[Created]:
        """Record a job, or find the one that has its key. Concurrent calls share a commit."""
        if self._has_prices and job.may_pay:
            job.row.billing = quoted(job.row, job.input, lambda provider: self.policy_of(provider).prices)
        return self._creates.submit(job)

    def apply(self, fact: Fact, action: Action | None = None) -> Awaitable[JobRecord]:
        """Commit a fact with the action behind it, and return the job after it. Concurrent calls share a commit."""
        return self._facts.submit((fact, action))

    @asynccontextmanager
    async def batch(self, *, dry_run: bool = False, hand_over: bool = False) -> AsyncIterator[JobBatch]:
        """One transaction. With `hand_over`, its commit also starts the creates and copies that it made due."""
        handover, committed = Handover(self.local_loops), False
        try:
            with watched("A write to the ledger"):
                async with self.database.transaction(self.writer) as transaction:
                    batch = JobBatch(transaction, self.policy_of, self.settings)
                    yield batch
                    if dry_run:
                        return
                    if hand_over and self.local_loops:
                        await handover.lease(batch)
                    batch.write()
            committed = True
        finally:
            handover.finish(committed=committed)
        batch.signal(self.signals)

    def policy_of(self, provider: str) -> Policy:
        return self._policies.get(provider, self._orphan_policy)

    def set_outlook(self, provider: str, outlook: Outlook) -> None:
        if policy := self._policies.get(provider):
            self._policies = {**self._policies, provider: replace(policy, outlook=outlook)}

    async def _create(self, jobs: list[NewJob]) -> list[Created | Refusal]:
        # This commit may mark a job as sent, and a submitter in this process then calls the provider at once.
        async with self.batch(hand_over=True) as batch:
            refused = await admission.refusals(batch.transaction, jobs, self._budgets)
            created = iter(await create_jobs(batch, [job for job in jobs if key_of(job.row) not in refused]))
        return [refused.get(key_of(job.row)) or next(created) for job in jobs]

    async def _apply(self, facts: list[tuple[Fact, Action | None]]) -> list[JobRecord | Exception]:
        results: list[JobRecord | Exception] = []
        # A fact that latches an end may start its download with this commit.
        async with self.batch(hand_over=True) as batch:
            await batch.lock({fact.job_id for fact, _ in facts})
            for fact, action in facts:
                before = batch.jobs.get(fact.job_id)
                if isinstance(fact, CreateAccepted) and fact.job_id not in batch.jobs:
                    # A failover has lost the job, and this reply may be the only trace of its bill.
                    batch.park(fact.provider, fact.observation, "orphan")
                try:
                    results.append(batch.apply(fact) if fact.job_id in batch.jobs else no_such_job(fact.job_id))
                except Exception as error:
                    results.append(error)
                if action and batch.jobs.get(fact.job_id) != before:
                    actions.record(batch.transaction, action)
        return results
