"""The fake's budgets and usage reports. Every job counts as made in the current period."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

from jobrelay.client.fake.files import TENANT
from jobrelay.client.fake.jobs import CURRENCY, Jobs
from jobrelay.schemas.bills import ZERO, money
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.records import JobRow
from jobrelay.schemas.usage import Budget, BudgetRequest, Dimension, Usage, UsageRow


def known_costs(rows: Iterable[JobRow]) -> list[Decimal]:
    return [row.billing.cost for row in rows if row.billing and row.billing.cost is not None]


class Spending:
    def __init__(self, jobs: Jobs) -> None:
        self.limits: dict[str, BudgetRequest] = {}
        self._jobs = jobs

    def budget(self, user: str) -> Budget:
        if user not in self.limits:
            raise Refusal(404, "budget_not_found", f"The user {user!r} has no budget.")
        amount, period = Decimal(self.limits[user].amount), self.limits[user].period
        rows = (job.row for job in self._jobs.all.values())
        used = sum((row.billing.held for row in rows if row.user == user and row.billing), ZERO)
        today = datetime.combine(datetime.now(UTC), time.min, UTC)
        resets = {"day": today + timedelta(days=1), "month": (today.replace(day=1) + timedelta(days=31)).replace(day=1)}
        return Budget(
            tenant=TENANT,
            user=user,
            amount=money(amount),
            currency=CURRENCY,
            period=period,
            used=money(used),
            left=money(max(amount - used, ZERO)),
            resets_at=resets.get(period),
        )

    def left_after(self, row: JobRow, price: Decimal | None) -> Decimal | None:
        """What the user's budget has left once it has paid for this job. Refuses a job that does not fit."""
        if row.user is None or row.user not in self.limits:
            return None
        if price is None:
            raise Refusal(402, "price_missing", f"A budget applies, and {row.model} has no price. See FakeRelay.model.")
        budget = self.budget(row.user)
        if price > Decimal(budget.left):
            detail = f"This job needs {money(price)}, and the budget of the user {row.user!r} has {budget.left} left."
            extra = {"resets_at": budget.resets_at.isoformat()} if budget.resets_at else {}
            raise Refusal(402, "budget_exceeded", detail, scope="user", **extra)
        return Decimal(budget.left) - price

    def usage(self, by: Sequence[Dimension], since: date | None, until: date | None, user: str | None) -> Usage:
        since = since or (until - timedelta(days=1) if until else datetime.now(UTC).date()).replace(day=1)
        parts: dict[tuple[tuple[str, Any], ...], list[JobRow]] = defaultdict(list)
        for row in (job.row for job in self._jobs.all.values()):
            day = row.finished_at and row.finished_at.date()
            if day and since <= day < (until or date.max) and user in (None, row.user):
                values = {"day": day, "tenant": TENANT, "user": row.user}
                values |= {"account": row.provider, "model": row.model, "route": row.route}
                parts[tuple(pair for pair in values.items() if pair[0] in by)].append(row)
        in_order = sorted(parts, key=lambda part: [value or "" for _, value in part])
        items = [_usage_row(dict(part), parts[part]) for part in in_order]
        return Usage(since=since, until=until, currency=CURRENCY, items=items)


def _usage_row(dimensions: dict[str, Any], rows: list[JobRow]) -> UsageRow:
    costs = known_costs(rows)
    seconds = [(row.finished_at - row.created_at).total_seconds() for row in rows if row.finished_at]
    return UsageRow(
        **dimensions,
        jobs=len(rows),
        failed=sum(row.state == "failed" for row in rows),
        canceled=sum(row.state == "canceled" for row in rows),
        shadows=0,
        unpriced=len(rows) - len(costs),
        cost=money(sum(costs, ZERO)) if costs else None,
        shadow_cost="0",
        late_cost="0",
        seconds_mean=sum(seconds) / len(seconds),
        seconds_max=max(seconds),
    )
