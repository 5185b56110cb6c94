"""Refuses a query that a route would not read whole. A mistyped filter must not widen a list to everyone's jobs."""

from collections import Counter
from collections.abc import Iterator
from typing import get_args, get_origin

from fastapi import Request
from fastapi.dependencies.models import Dependant

from jobrelay.schemas.errors import Refusal


async def refuse_unknown_parameters(request: Request) -> None:
    # A keyless link filters nothing, and pages add parameters to it to get past a cache.
    if not request.scope["query_string"] or "token" in request.path_params:
        return
    may_repeat = dict(_parameters(request.scope["route"].dependant))
    for name, count in Counter(name for name, _ in request.query_params.multi_items()).items():
        if name not in may_repeat:
            known = ", ".join(sorted(may_repeat)) or "none"
            raise Refusal(400, "unknown_parameter", f"There is no parameter {name[:80]!r}. This route takes: {known}.")
        if count > 1 and not may_repeat[name]:
            raise Refusal(400, "invalid_request", f"`{name}` is given more than once.")


def _parameters(dependant: Dependant) -> Iterator[tuple[str, bool]]:
    for field in dependant.query_params:
        shape = field.field_info.annotation
        yield field.alias, list in map(get_origin, (shape, *get_args(shape)))
    for dependency in dependant.dependencies:
        yield from _parameters(dependency)
