"""The first page: how much gets done, how fast, and what is falling behind."""

import asyncio
from datetime import UTC, datetime, timedelta

from msgspec import Struct
from starlette.responses import Response

from jobrelay.console import charts
from jobrelay.console.context import Context, go_to
from jobrelay.console.job_list import Span
from jobrelay.console.templating import SPANS
from jobrelay.ledger.reads import JobFilter
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.names import first_id_at
from jobrelay.service.access import visible_tenant
from jobrelay.service.stats import Stats
from jobrelay.service.trends import JOBS_READ_MAX, STEPS, trend


class Period(Struct, frozen=True):
    last: Span | None = None


async def _fitting_span(context: Context) -> Span:
    """Choose an hour, or five minutes if every job is newer than that."""
    edge = first_id_at("job", datetime.now(UTC) - timedelta(seconds=SPANS["5m"]))
    return "1h" if (await context.services.jobs.list_jobs(context.caller, JobFilter(), edge, 1)).items else "5m"


async def show(context: Context) -> Response:
    last, ledger = context.query(Period).last or await _fitting_span(context), context.services.ledger
    ends, stats = await asyncio.gather(
        trend(ledger.database, context.caller, SPANS[last]),
        Stats(ledger).snapshot(visible_tenant(context.caller, None)),
    )
    return await context.page(
        "overview",
        last=last,
        trend=ends,
        shown_seconds=ends.step_seconds * STEPS,
        jobs_read_max=JOBS_READ_MAX,
        throughput=charts.throughput(ends),
        latency=charts.latency(ends),
        stats=stats,
        configured=context.services.settings.providers,
    )


async def steer_provider(context: Context, name: str, verb: str) -> Response:
    if verb not in ("pause", "resume"):
        raise Refusal(404, "not_found", "An account can be paused or resumed.")
    await context.services.providers.set_paused(context.caller, name, paused=verb == "pause")
    return go_to(done=verb)
