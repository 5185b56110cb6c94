"""Lists, pauses and reads from provider accounts, on behalf of callers and operators."""

import asyncio
from collections.abc import Mapping

from jobrelay.adapters.addresses import Addresses
from jobrelay.adapters.types import NoSuchJob, ProviderJob, Record, Unreadable
from jobrelay.ledger import limits
from jobrelay.ledger.events import list_unmatched
from jobrelay.ledger.ledger import Ledger
from jobrelay.ledger.signals import task_topic
from jobrelay.net.http import CallFailed
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.records import JobRecord
from jobrelay.schemas.views import ApiKey, Page, ProviderAccount, UnmatchedEvent, WebhookUrl
from jobrelay.service.access import require_adopter, require_operator, require_writer
from jobrelay.service.actions import by_caller
from jobrelay.service.paging import page_of
from jobrelay.streams.revocations import send_revocations
from jobrelay.workers.account import Account

READ_SECONDS = 20


class Providers:
    def __init__(self, ledger: Ledger, accounts: Mapping[str, Account]) -> None:
        self._ledger = ledger
        self._accounts = accounts

    def account(self, name: str, tenant: str | None) -> Account:
        """Find an account, unless it is closed to this tenant. A tenant of None is an operator, who may use any."""
        usable = self._usable_by(tenant)
        if name not in usable:
            known = f"Use one of: {', '.join(usable)}." if usable else "None is set up for this tenant."
            raise Refusal(400, "provider_unknown", f"No provider is named {name[:80]!r}. {known}")
        return self._accounts[name]

    def _usable_by(self, tenant: str | None) -> list[str]:
        return [name for name, it in self._accounts.items() if tenant is None or it.adapter.account.serves(tenant)]

    async def read(self, name: str, job: ProviderJob) -> Record:
        """Read a provider job's status with a short time limit, because a caller is waiting."""
        try:
            async with asyncio.timeout(READ_SECONDS):
                return await self.account(name, None).read(job)
        except NoSuchJob:
            raise Refusal(404, "provider_job_not_found", f"{name} has no job {job.id}.") from None
        except (CallFailed, Unreadable, TimeoutError) as error:
            why = str(error) or f"no answer in {READ_SECONDS} seconds"
            raise Refusal(502, "provider_unavailable", f"The job's status cannot be read: {why}") from None

    async def read_for(self, job: JobRecord, provider_job_id: str) -> Record:
        return await self.read(job.row.provider, self.account(job.row.provider, None).about(job, provider_job_id))

    def webhook_url(self, caller: ApiKey, name: str, tenant: str, user: str | None, model: str | None) -> WebhookUrl:
        require_writer(caller)
        adapter = self.account(name, tenant).adapter
        account, traits = adapter.account, adapter.traits
        if traits.webhooks is None or not traits.can_read:
            raise Refusal(400, "invalid_request", f"No job of {adapter.title} can be adopted by a webhook.")
        if traits.webhooks_are_hints:
            require_adopter(caller, account.adopt_into)  # Its holder may be able to name any job of the account.
        if model and not traits.reads_under_model:
            raise Refusal(400, "invalid_request", f"A webhook URL for {adapter.title} takes no `model`.")
        if model:
            adapter.check_model(model)
        url = Addresses(self._ledger.settings, adapter).url(tenant, user, model)
        return WebhookUrl(url, tenant, user, adopts=account.adopt_into is not None)

    async def list_accounts(self, caller: ApiKey) -> Page[ProviderAccount]:
        require_operator(caller, "list provider accounts")
        stops = await limits.stopped_accounts(self._ledger.database, self._accounts)
        work = await limits.open_work(self._ledger.database)
        quotas = await limits.held_quotas(self._ledger.database)
        accounts = []
        for name in self._accounts:
            stop, (unsent, in_flight, in_review) = stops.get(name), work.get(name, (0, 0, 0))
            held = [f"{quota} is held: {it.reason}" for (provider, quota), it in quotas.items() if provider == name]
            accounts.append(
                ProviderAccount(
                    provider=name,
                    status=stop.status if stop else "active",
                    reason=stop.reason if stop else "; ".join(held) or None,
                    next_try_at=stop.next_try_at if stop else None,
                    jobs_unsent=unsent,
                    jobs_in_flight=in_flight,
                    jobs_in_review=in_review,
                )
            )
        return Page(accounts)

    async def set_paused(self, caller: ApiKey, name: str, *, paused: bool) -> ProviderAccount:
        require_operator(caller, "pause or resume a provider account")
        self.account(name, None)
        action = by_caller(caller, "provider.pause" if paused else "provider.resume", None, name)
        await limits.set_paused(self._ledger.database, name, caller.label if paused else None, action)
        self._ledger.signals.emit(task_topic("submit", name), to_all=True)
        accounts = await self.list_accounts(caller)
        await send_revocations(self._ledger.database, self._ledger.settings.kafka)
        return next(account for account in accounts.items if account.provider == name)

    async def unmatched(self, caller: ApiKey, cursor: int | None, limit: int) -> Page[UnmatchedEvent]:
        require_operator(caller, "see unmatched events")
        rows = await list_unmatched(self._ledger.database, cursor or 2**63 - 1, limit + 1)
        return page_of([UnmatchedEvent(*row) for row in rows], limit, lambda it: it.id)
