"""Budgets and usage reports, as callers send and see them. An amount is a decimal string."""

import csv
import io
import re
from collections.abc import Sequence
from datetime import date, datetime
from typing import Annotated, Literal, get_args

from msgspec import UNSET, Meta, Struct, UnsetType

from jobrelay.schemas.bills import Period

Dimension = Literal["tenant", "user", "account", "model", "route", "day"]

_FORMULA_START = re.compile(r'(?:^|(?<=;))(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])')
_NEGATIVE = re.compile(r"-[0-9]+(\.[0-9]+)?")


class BudgetRequest(Struct, forbid_unknown_fields=True):
    amount: Annotated[str, Meta(pattern=r"^[0-9]{1,15}(\.[0-9]{1,12})?$(?!\n)")]
    period: Period = "month"


class Budget(Struct, kw_only=True):
    """`used` counts the period's jobs by when they were created, and includes what open ones have reserved."""

    tenant: str
    user: str
    amount: str
    currency: str
    period: Period
    used: str
    left: str
    resets_at: datetime | None


class Removal(Struct):
    removed: bool  # False if there was nothing to remove.


class UsageRow(Struct, kw_only=True, gc=False):
    """The jobs that ended in a span of days. It has only the dimensions that were asked for.

    `jobs`, `failed`, `canceled` and the seconds from create to end leave shadows out. `unpriced` counts jobs and
    shadows whose cost is not known. `cost` is all that is known to be billed, or null if nothing is. It includes
    `shadow_cost`, and `late_cost`, which came to light after a job's completion event.
    """

    tenant: str | UnsetType = UNSET
    user: str | UnsetType | None = UNSET
    account: str | UnsetType = UNSET
    model: str | UnsetType = UNSET
    route: str | UnsetType | None = UNSET
    day: date | UnsetType = UNSET
    jobs: int
    failed: int
    canceled: int
    shadows: int
    unpriced: int
    cost: str | None = None
    shadow_cost: str
    late_cost: str
    seconds_mean: float | None = None
    seconds_max: float | None = None


class Usage(Struct, kw_only=True):
    since: date
    until: date | None
    currency: str
    items: list[UsageRow]

    def table(self, by: Sequence[Dimension]) -> list[list[object]]:
        """The names of the columns, and then the rows."""
        names = [*by, *(it for it in UsageRow.__struct_fields__ if it not in get_args(Dimension))]
        return [[*names, "currency"], *([*(getattr(row, it) for it in names), self.currency] for row in self.items)]

    def as_csv(self, by: Sequence[Dimension]) -> bytes:
        """The byte order mark makes a spreadsheet read it as UTF-8."""
        text = io.StringIO()
        rows = ([_as_text(cell) for cell in row] for row in self.table(by))
        csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
        return text.getvalue().encode("utf-8-sig")


def _as_text(cell: object) -> object:
    """A spreadsheet would run a cell that starts like a formula. Some also split a quoted cell at a semicolon."""
    return _FORMULA_START.sub("'", cell) if isinstance(cell, str) and not _NEGATIVE.fullmatch(cell) else cell
