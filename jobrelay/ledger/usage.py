"""The totals behind usage reports and budgets.

A job's share of the totals follows from its row alone. Each transaction records how it changed those shares, so a
total counts each job once, whether it was ended live, recovered or erased.
"""

from collections.abc import Collection, Iterator
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import get_args

import msgspec
from msgspec import Struct, field

from jobrelay.ledger.database import Database
from jobrelay.schemas.bills import ZERO
from jobrelay.schemas.records import JobRow
from jobrelay.schemas.usage import Dimension, UsageRow

FOLD_ROWS = 5000
MODEL_CHARS_MAX = 255


class _Change(Struct, gc=False):
    day: date
    tenant: str
    user: str
    provider: str
    model: str
    route: str
    jobs: int = 0
    failed: int = 0
    canceled: int = 0
    shadows: int = 0
    unpriced: int = 0
    seconds: float = 0
    seconds_max: float = 0
    cost: Decimal = ZERO
    shadow_cost: Decimal = ZERO
    late_cost: Decimal = ZERO
    held: Decimal = ZERO  # Against the budgets of the user, the tenant and the account.
    account_held: Decimal = ZERO  # Against the account's budget alone.
    job_ids: list[str] = field(default_factory=list)


class Changes:
    def __init__(self) -> None:
        self._changes: dict[tuple[date, str, str, str, str, str], _Change] = {}

    def __iter__(self) -> Iterator[_Change]:
        return iter(self._changes.values())

    def add(self, old: JobRow | None, new: JobRow) -> None:
        if not (new.billing or new.finished_at):
            return
        if old and (old.billing or old.finished_at):
            if _standing(old) == _standing(new):
                return
            self._count(old, -1)
        self._count(new, 1)

    def _of(self, row: JobRow, at: datetime, provider: str) -> _Change:
        model = row.model[:MODEL_CHARS_MAX]
        key = at.astimezone(UTC).date(), row.tenant, row.user or "", provider, model, row.route or ""
        return self._changes.get(key) or self._changes.setdefault(key, _Change(*key))

    def _count(self, row: JobRow, sign: int) -> None:
        billing = row.billing
        if billing and billing.held:
            # A budget counts a job in the period that accepted it.
            change = self._of(row, row.created_at, row.provider)
            if row.shadow_of:
                change.account_held += sign * billing.held
            else:
                change.held += sign * billing.held
            for provider in {it.provider for it in row.fallbacks} - {row.provider}:
                self._of(row, row.created_at, provider).account_held += sign * billing.held
        if row.finished_at is None:
            return
        change = self._of(row, row.finished_at, row.provider)
        change.unpriced += sign * (billing is None or billing.cost is None)
        if billing:
            billed = billing.billed
            change.cost += sign * billed
            if row.shadow_of:
                change.shadow_cost += sign * billed
            else:
                change.late_cost += sign * (billed - (billing.announced or ZERO))
        if sign > 0:
            change.job_ids.append(row.job_id)
        if row.shadow_of:
            change.shadows += sign
            return
        seconds = (row.finished_at - row.created_at).total_seconds()
        change.jobs += sign
        change.failed += sign * (row.state == "failed")
        change.canceled += sign * (row.state == "canceled")
        change.seconds += sign * seconds
        change.seconds_max = max(change.seconds_max, seconds)


def _standing(row: JobRow) -> tuple[object, ...]:
    """All that can change a job's share of the totals, or its export."""
    money = row.billing and (row.billing.held, row.billing.cost, row.finished_at and row.billing.billed)
    return money, row.finished_at, row.erased_at, row.provider, row.model, row.fallbacks


async def fold(database: Database) -> bool:
    """Move changes into the totals and the export. Returns whether more may be waiting."""
    async with database.transaction() as transaction:
        transaction.run("lock_usage_totals")
        ((count,),) = await transaction.rows("fold_usage", limit=FOLD_ROWS)
    return bool(count == FOLD_ROWS)


async def report(
    database: Database, by: Collection[Dimension], since: date, until: date | None, tenant: str | None, user: str | None
) -> list[UsageRow]:
    """Whole months come from the monthly totals, and the days around them from the daily ones."""
    until = until or date.max.replace(day=1)
    first_month = min(until, ((since - timedelta(days=1)).replace(day=28) + timedelta(days=4)).replace(day=1))
    end_month = first_month if "day" in by else max(first_month, until.replace(day=1))
    ((text,),) = await database.rows(
        "usage_report",
        since=since,
        until=until,
        first_month=first_month,
        end_month=end_month,
        tenant=tenant,
        user=user,
        is_per_user="user" in by or user is not None,
        **{f"by_{name}": name in by for name in get_args(Dimension)},
    )
    rows = msgspec.json.decode(text, type=list[UsageRow])
    for row in rows:
        # The query leaves out what is null, and so gives an empty name for "none".
        row.user, row.route = (None if it == "" else it for it in (row.user, row.route))
    return rows


async def exported(
    database: Database, tenant: str | None, after: tuple[datetime, str], limit: int
) -> list[tuple[datetime, str]]:
    """The next jobs of the export, each with its place in it."""
    return await database.rows("exported_jobs", tenant=tenant, at=after[0], job_id=after[1], limit=limit)
