"""A route's canary arms, and its jobs beside their shadows."""

from datetime import UTC, datetime, timedelta

from msgspec import Struct
from starlette.responses import Response

from jobrelay.console.context import Context
from jobrelay.console.job_list import Span
from jobrelay.console.templating import SPANS
from jobrelay.ledger.browsing import Selection
from jobrelay.ledger.reads import JobFilter
from jobrelay.schemas.comparisons import Arm
from jobrelay.schemas.names import first_id_at
from jobrelay.schemas.requests import Label
from jobrelay.schemas.views import Job

JOBS_MAX = 10_000
PAIRS = 10
SAMPLES_FROM = 50


class Choice(Struct, frozen=True):
    route: Label | None = None
    last: Span = "24h"


async def _newest_of(context: Context, route: str, arm: Arm) -> Job | None:
    wanted = JobFilter(route=route, provider=arm.provider, states=["completed"])
    jobs = await context.services.jobs.list_jobs(context.caller, wanted, None, SAMPLES_FROM)
    return next((job for job in jobs.items if job.model == arm.model and not job.erased_at), None)


async def show(context: Context) -> Response:
    choice, comparisons, caller = context.query(Choice), context.services.comparisons, context.caller
    route = choice.route or next(iter(comparisons.route_names(caller)), None)
    if route is None:
        return await context.page("routes", route=None, last=choice.last)
    since = datetime.now(UTC) - timedelta(seconds=SPANS[choice.last])
    edge = await context.browsing.nth_newest(
        caller, Selection(route=route, first_id=first_id_at("job", since)), JOBS_MAX
    )
    (comparison,) = await comparisons.compare(caller, route, edge or since)
    pairs = await comparisons.recent_pairs(caller, route, PAIRS)
    return await context.page(
        "routes",
        route=route,
        last=choice.last,
        comparison=comparison,
        cut_to=edge and JOBS_MAX,
        roles=[(arm, "canary" if number else "main") for number, arm in enumerate(comparison.arms)],
        samples=[await _newest_of(context, route, arm) for arm in comparison.arms] if len(comparison.arms) > 1 else [],
        pairs=[(await context.services.jobs.explain(pair), await context.browsing.input_of(pair[0])) for pair in pairs],
    )
