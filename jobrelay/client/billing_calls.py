"""The requests for batches, groups, budgets and usage."""

from collections.abc import Mapping, Sequence
from datetime import date
from decimal import Decimal
from typing import Any

from msgspec import Raw

from jobrelay.client.calls import scoped, segment
from jobrelay.client.protocol import Call
from jobrelay.schemas.bills import Period
from jobrelay.schemas.groups import Group
from jobrelay.schemas.usage import Budget, Dimension, Removal, Usage
from jobrelay.schemas.views import Batch, Export


def create_many(jobs: Sequence[Mapping[str, Any] | Raw]) -> Call[Batch]:
    """Each is the body of a create, with its `key` beside the other fields."""
    return Call("POST", "/v1/jobs/batch", Batch, body={"jobs": jobs})


def group(name: str, wait_seconds: int = 0) -> Call[Group]:
    return Call("GET", f"/v1/groups/{segment(name)}", Group, wait_seconds=wait_seconds)


def close_group(name: str, callback_url: str | None = None) -> Call[Group]:
    return Call("POST", f"/v1/groups/{segment(name)}/close", Group, body={"callback_url": callback_url})


def cancel_group(name: str) -> Call[Group]:
    return Call("POST", f"/v1/groups/{segment(name)}/cancel", Group, body={})


def budget(user: str) -> Call[Budget]:
    return Call("GET", f"/v1/users/{segment(user)}/budget", Budget)


def set_budget(user: str, amount: Decimal | str | int, period: Period = "month") -> Call[Budget]:
    body = {"amount": f"{amount:f}" if isinstance(amount, Decimal) else str(amount), "period": period}
    return Call("PUT", f"/v1/users/{segment(user)}/budget", Budget, body=body)


def remove_budget(user: str) -> Call[Removal]:
    return Call("DELETE", f"/v1/users/{segment(user)}/budget", Removal)


def usage(
    by: Sequence[Dimension] = (), since: date | str | None = None, until: date | str | None = None, **filters: Any
) -> Call[Usage]:
    return Call("GET", "/v1/usage", Usage, {"by": list(by), "since": since, "until": until, **scoped(filters)})


def export(cursor: str | None = None, **filters: Any) -> Call[Export]:
    return Call("GET", "/v1/export", Export, {"cursor": cursor, **filters})
