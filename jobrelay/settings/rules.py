"""A rule that says what a provider's reply means."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from jobrelay.schemas.paths import checked_path
from jobrelay.settings.fields import Section, Several

JobVerdict = Literal["queued", "running", "completed", "failed", "canceled"]
CallVerdict = Literal["rejected", "missing", "hold_account", "hold_model", "uncertain"]
Verdict = Literal[JobVerdict, CallVerdict]

_TEXT_OR_ROOT = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|\$""")


def as_list(value: object) -> object:
    """Wrap a single value in a list. It is not split, because a status or a path may hold spaces and commas."""
    return [value] if isinstance(value, str | int) else value


def as_filter(condition: str) -> str:
    """JSONPath tests only the items of a list, so return the path that tests a list of one body."""
    return f"$[?{_TEXT_OR_ROOT.sub(lambda it: it[1] or '$[0]', condition)}]"


def _checked_condition(condition: str) -> str:
    try:
        checked_path(as_filter(condition))
    except ValueError:
        raise ValueError("must be a JSONPath condition such as $.code == 402 && $.done != true") from None
    return condition


Texts = Annotated[tuple[Annotated[str, Field(coerce_numbers_to_str=True)], ...], BeforeValidator(as_list)]


class Rule(Section):
    """It fits a reply if each condition that it has holds."""

    then: Verdict
    call: Several[Literal["create", "status", "result", "cancel"]] = ()
    http: Annotated[tuple[Annotated[int, Field(ge=200, le=599)], ...], BeforeValidator(as_list)] = ()
    status: Texts = ()
    says: Texts = ()
    when: Annotated[str, AfterValidator(_checked_condition)] | None = None

    @model_validator(mode="after")
    def _spares_some_reply(self) -> Self:
        if self.then not in ("queued", "running") and not (self.http or self.status or self.says or self.when):
            raise ValueError(f"needs http, status, says or when, or every reply would be {self.then}")
        if "" in self.says:
            raise ValueError("has an empty text in says, which every reply would hold")
        return self
