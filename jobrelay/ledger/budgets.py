"""Budgets, and how much of each is used. A user's is in the ledger; a tenant's and an account's are in the settings."""

from collections.abc import Sequence
from datetime import datetime
from decimal import Decimal
from typing import NamedTuple

from msgspec import Struct

from jobrelay.ledger import actions
from jobrelay.ledger.batch import as_json
from jobrelay.ledger.database import Database, Transaction
from jobrelay.schemas.actions import Action
from jobrelay.schemas.bills import Period
from jobrelay.settings import Settings


class Limit(Struct, frozen=True):
    """An account's budget has only `provider`, and a tenant's has no `user`."""

    tenant: str
    user: str
    amount: Decimal
    period: Period
    provider: str = ""

    @property
    def scope(self) -> str:
        return "account" if self.provider else "user" if self.user else "tenant"

    @property
    def name(self) -> str:
        return self.provider or self.user or self.tenant


class Use(NamedTuple):
    used: Decimal
    resets_at: datetime | None


def in_settings(settings: Settings) -> list[Limit]:
    tenants = ((name, it.budget) for name, it in settings.tenants.items())
    accounts = ((name, it.budget) for name, it in settings.providers.items())
    return [
        *(Limit(name, "", it.amount, it.period) for name, it in tenants if it),
        *(Limit("", "", it.amount, it.period, name) for name, it in accounts if it),
    ]


async def uses(database: Database | Transaction, limits: Sequence[Limit]) -> dict[Limit, Use]:
    rows = await database.rows("budgets_used", budgets=as_json(limits)) if limits else []
    return {limit: Use(*row) for limit, row in zip(limits, rows, strict=True)}


async def of_user(database: Database, tenant: str, user: str) -> Limit | None:
    return next((Limit(*row) for row in await database.rows("user_budget", tenant=tenant, user=user)), None)


async def set_for_user(database: Database, limit: Limit, action: Action) -> None:
    values = {"tenant": limit.tenant, "user": limit.user, "amount": limit.amount, "period": limit.period}
    await actions.change(database, action, "set_user_budget", **values)


async def remove_for_user(database: Database, tenant: str, user: str, action: Action) -> bool:
    return bool(await actions.change(database, action, "remove_user_budget", tenant=tenant, user=user))
