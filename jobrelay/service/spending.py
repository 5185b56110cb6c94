"""Users' budgets, usage reports, and the export of ended jobs."""

import re
from collections.abc import Collection
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

from jobrelay.ledger import budgets, reads, usage
from jobrelay.ledger.budgets import Limit
from jobrelay.ledger.ledger import Ledger
from jobrelay.schemas.actions import digest
from jobrelay.schemas.bills import ZERO, money
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.names import JOB_ID_PATTERN
from jobrelay.schemas.render import render_job
from jobrelay.schemas.usage import Budget, BudgetRequest, Dimension, Removal, Usage
from jobrelay.schemas.views import ApiKey, Export
from jobrelay.service.actions import by_caller
from jobrelay.streams.revocations import send_revocations

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_TICK = timedelta(microseconds=1)
_CURSOR = re.compile(rf"([0-9]{{1,17}})-({JOB_ID_PATTERN})?")


class Spending:
    def __init__(self, ledger: Ledger) -> None:
        self._database = ledger.database
        self._settings = ledger.settings

    async def budget(self, tenant: str, user: str) -> Budget:
        limit = await budgets.of_user(self._database, tenant, user)
        if limit is None:
            raise Refusal(404, "budget_not_found", f"The user {user!r} has no budget.")
        return await self._with_use(limit)

    async def set_budget(self, tenant: str, user: str, request: BudgetRequest, caller: ApiKey) -> Budget:
        limit = Limit(tenant, user, Decimal(request.amount), request.period)
        action = by_caller(caller, "budget.set", tenant, digest(user), amount=money(limit.amount), period=limit.period)
        await budgets.set_for_user(self._database, limit, action)
        await send_revocations(self._database, self._settings.kafka)
        return await self._with_use(limit)

    async def remove_budget(self, tenant: str, user: str, caller: ApiKey) -> Removal:
        action = by_caller(caller, "budget.remove", tenant, digest(user))
        removed = await budgets.remove_for_user(self._database, tenant, user, action)
        await send_revocations(self._database, self._settings.kafka)
        return Removal(removed)

    async def _with_use(self, limit: Limit) -> Budget:
        used, resets_at = (await budgets.uses(self._database, [limit]))[limit]
        return Budget(
            tenant=limit.tenant,
            user=limit.user,
            amount=money(limit.amount),
            currency=self._settings.currency,
            period=limit.period,
            used=money(used),
            left=money(max(limit.amount - used, ZERO)),
            resets_at=resets_at,
        )

    async def report(
        self, by: Collection[Dimension], since: date | None, until: date | None, tenant: str | None, user: str | None
    ) -> Usage:
        """By default it covers the month of the last day that is asked for."""
        if any(day and not 1970 <= day.year < 9999 for day in (since, until)):
            raise Refusal(400, "invalid_request", "`since` and `until` take the years from 1970 to 9998.")
        since = since or (until - timedelta(days=1) if until else datetime.now(UTC).date()).replace(day=1)
        if until and until <= since:
            raise Refusal(400, "invalid_request", "`until` is the first day left out, so it must follow `since`.")
        rows = await usage.report(self._database, by, since, until, tenant, user)
        return Usage(since=since, until=until, currency=self._settings.currency, items=rows)

    async def export(self, tenant: str | None, cursor: str | None, limit: int) -> Export:
        parts = _CURSOR.fullmatch(cursor := cursor or "0-")
        if parts is None:
            raise Refusal(400, "invalid_request", "`cursor` is not one that an export gave.")
        after = _EPOCH + int(parts[1]) * _TICK, parts[2] or ""
        places = await usage.exported(self._database, tenant, after, limit + 1)
        page = places[:limit]
        jobs = await reads.load_jobs(self._database, [job_id for _, job_id in page])
        if page:
            cursor = f"{(page[-1][0] - _EPOCH) // _TICK}-{page[-1][1]}"
        kept = dict.fromkeys(job_id for _, job_id in page if job_id in jobs)  # The others have been reduced.
        items = [render_job(jobs[it], self._settings.api_url) for it in kept]
        return Export(items, cursor, has_more=len(places) > limit)
