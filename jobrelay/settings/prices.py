"""Prices and budgets."""

from decimal import Decimal
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from jobrelay.schemas.bills import Period
from jobrelay.schemas.paths import checked_path
from jobrelay.schemas.states import EndState
from jobrelay.settings.fields import Section, Several, shaped

INPUT = "$.input"

Amount = Annotated[Decimal, Field(ge=0, lt=10**12)]
UnitPath = Annotated[
    str, shaped(r"\$\.(input|usage)[.\[].+", "a path that starts with $.input or $.usage"), AfterValidator(checked_path)
]
Currency = Annotated[str, shaped(r"[A-Z]{3}", "a code of three capitals, such as USD")]


class Price(Section):
    """Its parts add up."""

    per_job: Amount | None = None
    per_second: Amount | None = None
    per_file: Amount | None = None
    per_unit: dict[UnitPath, Amount] = Field(default_factory=dict)
    unit_defaults: dict[UnitPath, Amount] = Field(default_factory=dict)
    reserve: Amount | None = None
    billed_ends: Several[EndState] | None = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if not self.per_unit and (self.per_job, self.per_second, self.per_file, self.reserve) == (None,) * 4:
            raise ValueError("needs per_job, per_second, per_file, per_unit or reserve")
        if any(path not in self.per_unit or not path.startswith(INPUT) for path in self.unit_defaults):
            raise ValueError("may have unit_defaults only for paths into the input that per_unit has")
        return self


class BudgetSettings(Section):
    amount: Amount
    period: Period = "month"
