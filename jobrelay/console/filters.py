"""The filters of a list of jobs, as a URL holds them."""

from datetime import UTC, datetime, timedelta
from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct

from jobrelay.console.forms import invalid
from jobrelay.console.templating import SPANS
from jobrelay.ledger.browsing import Selection
from jobrelay.schemas.requests import Label
from jobrelay.schemas.states import State
from jobrelay.schemas.stats import OPEN_STATES

Span = Literal["5m", "1h", "24h", "7d"]

_EARLIEST, _LATEST = datetime(1970, 1, 1, tzinfo=UTC), datetime(9000, 1, 1, tzinfo=UTC)


class Paging(Struct, frozen=True):
    cursor: Label | None = None


class RowPaging(Struct, frozen=True):
    cursor: Annotated[int, Meta(ge=1, le=2**63 - 1)] | None = None


class Pin(Struct, frozen=True):
    as_of: str | None = None


class Filters(Struct, frozen=True):
    state: Literal[State, "open"] | None = None
    provider: Label | None = None
    model: Label | None = None
    route: Label | None = None
    tenant: Label | None = None
    user: Label | None = None
    group: Label | None = None
    last: Span | None = None
    since: str | None = None
    until: str | None = None
    ended_since: str | None = None
    ended_until: str | None = None
    shadows: Literal["too", "only"] | None = None
    erring: bool = False

    def selection(self) -> Selection:
        recent = datetime.now(UTC) - timedelta(seconds=SPANS[self.last]) if self.last else None
        return Selection(
            tenant=self.tenant,
            provider=self.provider,
            model=self.model,
            route=self.route,
            user=self.user,
            group=self.group,
            states=OPEN_STATES if self.state == "open" else (self.state,) if self.state else get_args(State),
            since=max(filter(None, (moment(self.since), recent)), default=None),
            until=moment(self.until),
            ended_since=moment(self.ended_since),
            ended_until=moment(self.ended_until),
            shadows={None: False, "too": None, "only": True}[self.shadows],
            erring=self.erring,
        )


def moment(text: str | None) -> datetime | None:
    if not text:
        return None
    try:
        given = datetime.fromisoformat(text)
    except ValueError:
        raise invalid(f"{text[:80]!r} is not a time such as 2026-03-01T14:30.") from None
    return min(max(given if given.tzinfo else given.replace(tzinfo=UTC), _EARLIEST), _LATEST).astimezone(UTC)
