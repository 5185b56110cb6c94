"""Turns an account's prices into a quote for one job, and a provider's report into an amount."""

from collections.abc import Callable, Mapping
from decimal import Decimal, InvalidOperation
from fnmatch import fnmatchcase
from typing import Any

from msgspec import Struct, field, json

from jobrelay.lifecycle.routing import mapped_input, targets_of
from jobrelay.schemas.bills import ZERO, Billing, Quote
from jobrelay.schemas.paths import matches
from jobrelay.schemas.records import JobRow, Target
from jobrelay.schemas.states import EndState
from jobrelay.schemas.text import JsonText
from jobrelay.settings.prices import INPUT, Price

# Unless a price sets `reserve`, a budget holds this much run time for each job, and one file.
RESERVED_SECONDS = 60
# Every amount then fits the 28 digits within which sums of decimals are exact.
SMALLEST, AMOUNT_MAX = Decimal("1e-12"), 10**12

_decode = json.Decoder(float_hook=Decimal).decode


class PriceList(Struct, frozen=True):
    currency: str = "USD"
    prices: Mapping[str, Price] = field(default_factory=dict)
    run_seconds: tuple[str, float] | None = None  # The usage field that holds the run time, and its unit in seconds.
    billed_ends: tuple[EndState, ...] = ("completed", "canceled")
    bills_failures_of: tuple[str, ...] = ()

    def find(self, model: str) -> Price | None:
        """By the whole name, then by the name without its version, and then by the longest pattern."""
        patterns = sorted((it for it in self.prices if "*" in it and fnmatchcase(model, it)), key=len, reverse=True)
        return next((self.prices[it] for it in (model, model.partition(":")[0], *patterns) if it in self.prices), None)

    def ends_billed_for(self, model: str) -> tuple[EndState, ...]:
        return (*self.billed_ends, "failed") if model.startswith(self.bills_failures_of) else self.billed_ends


def quoted(row: JobRow, job_input: JsonText | None, prices_of: Callable[[str], PriceList]) -> Billing | None:
    """A quote for each place where the job may run, or None if none has a price."""
    quotes = []
    for target in targets_of(row):
        price_list = prices_of(target.provider)
        if price_list.prices and (price := price_list.find(target.model)):
            quotes.append(_quote(price_list, price, target, job_input))
    return Billing(prices_of(row.provider).currency, tuple(quotes)) if quotes else None


def _quote(price_list: PriceList, price: Price, target: Target, job_input: JsonText | None) -> Quote:
    per_input = {path: amount for path, amount in price.per_unit.items() if path.startswith(INPUT)}
    per_usage = {path: amount for path, amount in price.per_unit.items() if path not in per_input}
    fixed: Decimal | None = price.per_job or ZERO
    if per_input:
        sent = job_input and mapped_input(target, job_input)
        of_input = priced_units(per_input, "input", sent, price.unit_defaults)
        fixed = None if of_input is None else of_input + (price.per_job or ZERO)
    elif not per_usage and (price.per_job, price.per_second, price.per_file) == (None,) * 3:
        fixed = None  # It has only a reserve, for a provider that states each cost itself.
    per_file, per_second = price.per_file or ZERO, price.per_second or ZERO
    usual = None if fixed is None or per_usage else fixed + per_file + per_second * RESERVED_SECONDS
    if per_second and price_list.run_seconds:
        name, seconds = price_list.run_seconds
        per_usage[f"$.usage['{name}']"] = per_second * Decimal(str(seconds))
    return Quote(
        target.provider,
        target.model,
        fixed,
        usual if price.reserve is None else max(price.reserve, fixed or ZERO),
        per_file,
        per_usage,
        price.billed_ends or ("completed",),
        price.billed_ends or price_list.ends_billed_for(target.model),
    )


def amount_for(quote: Quote, end: EndState, usage: JsonText | None) -> Decimal | None:
    """What a provider job that ended so costs, without its files. None if a part is unknown."""
    if quote.fixed is None and (end in quote.fixed_ends or end in quote.usage_ends):
        return None
    measured = priced_units(quote.per_usage, "usage", usage, {}) if end in quote.usage_ends else ZERO
    return None if measured is None else measured + ((quote.fixed or ZERO) if end in quote.fixed_ends else ZERO)


def priced_units(
    prices: Mapping[str, Decimal], name: str, text: JsonText | None, defaults: Mapping[str, Decimal]
) -> Decimal | None:
    """The sum of each path's count times its price. None if a path finds no count, or something else."""
    if not prices:
        return ZERO
    if text is None:
        return None
    document, total = {name: _decode(text)}, ZERO
    for path, price in prices.items():
        found = [value for _, value in matches(path, document) if value is not None]
        for value in found or [defaults.get(path)]:
            if (count := as_amount(value)) is None:
                return None
            total += count * price
    return as_amount(total)


def as_amount(value: Any) -> Decimal | None:
    """Some APIs give numbers as text. A negative or absurd one must not reach a budget."""
    try:
        amount = Decimal(value) if type(value) in (int, str, Decimal) else None
        return amount.quantize(SMALLEST).normalize() + 0 if amount is not None and 0 <= amount < AMOUNT_MAX else None
    except InvalidOperation:
        return None
