"""The first page: how much gets done, how fast, and what is falling behind."""

import asyncio
from datetime import UTC, datetime, timedelta

from msgspec import Struct
from starlette.responses import Response

from jobrelay.console import charts
from jobrelay.console.job_list import Span
from jobrelay.console.templating import SPANS
from jobrelay.console.visit import Visit, go_to
from jobrelay.ledger.reads import JobFilter
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.names import first_id_at
from jobrelay.service.access import visible_tenant
from jobrelay.service.trends import JOBS_READ_MAX, STEPS, trend
from jobrelay.service.vitals import Vitals


class Period(Struct, frozen=True):
    last: Span | None = None


async def _fitting_span(visit: Visit) -> Span:
    """An hour, unless every job is so new that it would fall in that chart's last bars."""
    edge = first_id_at("job", datetime.now(UTC) - timedelta(seconds=SPANS["5m"]))
    return "1h" if (await visit.services.jobs.list_jobs(visit.caller, JobFilter(), edge, 1)).items else "5m"


async def show(visit: Visit) -> Response:
    last, ledger = visit.query(Period).last or await _fitting_span(visit), visit.services.ledger
    ends, vitals = await asyncio.gather(
        trend(ledger.database, visit.caller, SPANS[last]), Vitals(ledger).snapshot(visible_tenant(visit.caller, None))
    )
    return await visit.page(
        "overview",
        last=last,
        trend=ends,
        shown_seconds=ends.step_seconds * STEPS,
        jobs_read_max=JOBS_READ_MAX,
        throughput=charts.throughput(ends),
        latency=charts.latency(ends),
        vitals=vitals,
        configured=visit.services.settings.providers,
    )


async def steer_provider(visit: Visit, name: str, verb: str) -> Response:
    if verb not in ("pause", "resume"):
        raise Refusal(404, "not_found", "An account can be paused or resumed.")
    await visit.services.providers.set_paused(visit.caller, name, paused=verb == "pause")
    return go_to(done=verb)
