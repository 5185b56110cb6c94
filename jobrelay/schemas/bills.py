"""What a job may cost and what it did cost, as the ledger holds it. Money is always a `Decimal`."""

from decimal import Decimal
from typing import Literal

from msgspec import Struct, field

from jobrelay.schemas.states import EndState

Basis = Literal["price_list", "provider"]
Period = Literal["day", "month", "total"]

ZERO = Decimal(0)


def money(amount: Decimal) -> str:
    """Spell an amount with no exponent and no trailing zeros."""
    return f"{amount.normalize():f}"


class Quote(Struct, frozen=True, omit_defaults=True, gc=False):
    """One model's price for one input. The job keeps it, so a change of prices leaves open jobs as they were."""

    provider: str
    model: str
    fixed: Decimal | None  # The parts that the input decides. None if the input lacks one.
    reserve: Decimal | None  # What a budget holds while the cost is not known. None if nothing bounds it.
    per_file: Decimal = ZERO
    per_usage: dict[str, Decimal] = field(default_factory=dict)  # By a path into `{"usage": ...}`.
    fixed_ends: tuple[EndState, ...] = ("completed",)
    usage_ends: tuple[EndState, ...] = ("completed", "canceled")


class Bill(Struct, frozen=True, omit_defaults=True, gc=False):
    """What one provider job costs."""

    provider_job_id: str
    attempt: int
    amount: Decimal | None = None
    basis: Basis = "price_list"
    before_files: Decimal | None = None  # The amount so far, while the job's files are not yet counted.
    is_read: bool = False  # A status read has said all that can be learned.

    @property
    def is_open(self) -> bool:
        return self.amount is None and self.before_files is None and not self.is_read


class Billing(Struct, frozen=True, omit_defaults=True, gc=False):
    currency: str
    quotes: tuple[Quote, ...] = ()
    bills: tuple[Bill, ...] = ()
    cost: Decimal | None = None  # Set once the job has ended and its last attempt's bill is known.
    announced: Decimal | None = None  # The part of the cost that its completion event carries. None until the end.
    held: Decimal = ZERO  # What counts against budgets: the known bills, and a reserve for each unknown one.
    budget_left: Decimal | None = None  # What its user's budget had left once this job was accepted.

    @property
    def billed(self) -> Decimal:
        return sum((bill.amount or ZERO for bill in self.bills), ZERO)

    @property
    def basis(self) -> Basis:
        bases = {bill.basis for bill in self.bills if bill.amount is not None}
        return "provider" if bases == {"provider"} else "price_list"

    def quote(self, provider: str, model: str) -> Quote | None:
        return next((it for it in self.quotes if (it.provider, it.model) == (provider, model)), None)
