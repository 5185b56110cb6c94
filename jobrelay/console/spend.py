"""What jobs have cost, by day and by who or what ran them, and how much of each budget is used."""

import heapq
from datetime import UTC, datetime, time, timedelta
from decimal import Decimal
from typing import Literal

from msgspec import Struct
from starlette.responses import Response

from jobrelay.console import charts
from jobrelay.console.context import Context
from jobrelay.console.notices import Notice, unchanged
from jobrelay.console.templating import amount
from jobrelay.schemas.requests import Label
from jobrelay.schemas.usage import BudgetRequest, Dimension
from jobrelay.service.access import require_tenant, visible_tenant
from jobrelay.service.browsing import PAGE

BREAKDOWNS: dict[str, tuple[Dimension, ...]] = {
    "model": ("model", "account"),
    "account": ("account",),
    "user": ("user", "tenant"),
    "route": ("route",),
    "tenant": ("tenant",),
}
BY_DAY: tuple[Dimension, ...] = ("day",)
DAYS = {"7d": 7, "30d": 30, "90d": 90}


class Choice(Struct, frozen=True):
    by: Literal["model", "account", "user", "route", "tenant"] = "model"
    last: Literal["7d", "30d", "90d"] = "30d"


class BudgetOwner(Struct, frozen=True):
    tenant: Label
    user: Label


async def show(context: Context) -> Response:
    choice, tenant, spending = context.query(Choice), visible_tenant(context.caller, None), context.services.spending
    today = datetime.now(UTC).date()
    days = [today - timedelta(days=back) for back in reversed(range(DAYS[choice.last]))]
    daily = (await spending.report(BY_DAY, days[0], None, tenant, None)).items
    costs = {row.day: Decimal(row.cost or 0) for row in daily}
    rows = (await spending.report(BREAKDOWNS[choice.by], days[0], None, tenant, None)).items
    dearest = heapq.nlargest(PAGE, rows, key=lambda row: (Decimal(row.cost or 0), row.jobs))
    users = [(row.tenant, row.user) for row in dearest if row.tenant and row.user]
    return await context.page(
        "spend",
        choice=choice,
        breakdowns=BREAKDOWNS,
        periods=DAYS,
        since=datetime.combine(days[0], time(), UTC),
        daily=daily,
        total=sum(costs.values(), Decimal(0)),
        today=costs.get(today, 0),
        shadow_cost=sum(Decimal(row.shadow_cost) for row in daily),
        chart=charts.spend({day: costs.get(day, Decimal(0)) for day in days}, context.services.settings.currency),
        rows=dearest,
        rows_left_out=len(rows) - len(dearest),
        budgets=await context.browsing.budgets(context.caller, users),
    )


async def change_budget(context: Context) -> Response:
    owner, spending = context.fields(BudgetOwner), context.services.spending
    require_tenant(context.caller, owner.tenant)
    if context.form.get("verb") == "remove":
        removal = await spending.remove_budget(owner.tenant, owner.user, context.caller)
        return context.done(Notice("You removed the budget.") if removal.removed else unchanged("there was no budget"))
    budget = await spending.set_budget(owner.tenant, owner.user, context.fields(BudgetRequest), context.caller)
    limit, left = (amount(it, budget.currency) for it in (budget.amount, budget.left))
    return context.done(Notice(f"You set the budget to {limit}, which left {left}."))
