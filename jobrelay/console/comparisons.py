"""A route's targets and shadows side by side, with the verdict of `jobrelay compare`."""

from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from msgspec import Struct
from starlette.responses import Response

from jobrelay.console.context import Context
from jobrelay.console.filters import Span
from jobrelay.console.templating import SPANS
from jobrelay.ledger.browsing import Selection
from jobrelay.schemas.comparisons import Arm, Comparison, breaches
from jobrelay.schemas.requests import Label
from jobrelay.schemas.thresholds import DEFAULTS
from jobrelay.settings.routes import RouteSettings

JOBS_MAX = 10_000
PAIRS = 10


class Choice(Struct, frozen=True):
    route: Label | None = None
    last: Span = "24h"


class Row(NamedTuple):
    arm: Arm
    role: str
    is_shadow: bool = False


def _role(route: RouteSettings, arm: Arm) -> str:
    """Say what the settings give this target. Its count of jobs cannot tell an old target from a new one."""
    target = next((it for it in route.targets if (it.provider, it.model) == (arm.provider, arm.model)), None)
    if target is None or not (target.weight or target.fallback):
        return "no longer a target"
    share = f"{100 * target.weight / sum(it.weight for it in route.targets):.3g}% of new jobs"
    return "fallback only" if not target.weight else f"{share}, and fallback" if target.fallback else share


def _rows(route: RouteSettings, comparison: Comparison) -> list[Row]:
    shadows = [Row(arm, "shadow", is_shadow=True) for arm in comparison.shadow_arms]
    return [*(Row(arm, _role(route, arm)) for arm in comparison.arms), *shadows]


async def show(context: Context) -> Response:
    choice, comparisons, caller = context.query(Choice), context.services.comparisons, context.caller
    route = choice.route or next(iter(comparisons.route_names(caller)), None)
    if route is None:
        return await context.page("routes", route=None, last=choice.last)
    since, browsing = datetime.now(UTC) - timedelta(seconds=SPANS[choice.last]), context.browsing
    edge = await browsing.nth_newest(caller, Selection(route=route, since=since), JOBS_MAX)
    (comparison,) = await comparisons.compare(caller, route, edge or since)
    pairs = await comparisons.recent_pairs(caller, route, PAIRS)
    results = [
        Selection(route=route, provider=arm.provider, model=arm.model, states=["completed"], since=comparison.since)
        for arm in comparison.arms
    ]
    return await context.page(
        "routes",
        route=route,
        last=choice.last,
        comparison=comparison,
        breaches=list(breaches(comparison, DEFAULTS)),
        cut_to=edge and JOBS_MAX,
        rows=_rows(context.services.settings.routes[route], comparison),
        samples=[await browsing.newest(caller, it) for it in results] if len(results) > 1 else [],
        pairs=[(await context.services.jobs.explain(pair), await browsing.input_of(pair[0])) for pair in pairs],
    )
