"""The first page: what is wrong, how much gets done, and how fast."""

import asyncio
from datetime import UTC, datetime, timedelta

from msgspec import Struct
from starlette.responses import Response

from jobrelay.console import charts
from jobrelay.console.context import Context
from jobrelay.console.filters import Span
from jobrelay.console.notices import Notice, unchanged
from jobrelay.console.templating import SPANS
from jobrelay.ledger import limits
from jobrelay.ledger.reads import JobFilter
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.health import account_level
from jobrelay.schemas.names import first_id_at
from jobrelay.service.access import visible_tenant
from jobrelay.service.stats import Stats
from jobrelay.service.trends import JOBS_READ_MAX, STEPS, trend

TROUBLES_MAX = 10
# Events that wait for longer than this are behind.
LAG_SECONDS_MAX = 60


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
    troubles = [it for it in ends.models if it.level != "healthy"]
    troubles.sort(key=lambda it: (it.level != "failing", -it.failed - it.erring - it.hung, it.provider, it.model))
    return await context.page(
        "overview",
        last=last,
        trend=ends,
        troubles=troubles[:TROUBLES_MAX],
        troubles_left_out=len(troubles[TROUBLES_MAX:]),
        held_quotas=await limits.held_quotas(ledger.database) if context.caller.operator else {},
        account_level=account_level,
        lag_seconds_max=LAG_SECONDS_MAX,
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
    providers = context.services.providers
    before = {it.provider: it.status for it in (await providers.list_accounts(context.caller)).items}.get(name)
    if before == ("paused" if verb == "pause" else "active"):
        return context.done(unchanged(f"{name} was already {before}"))
    after = await providers.set_paused(context.caller, name, paused=verb == "pause")
    if verb == "pause":
        return context.done(Notice(f"You paused {name}. That did not stop its jobs in flight."))
    if after.status == "active":
        return context.done(Notice(f"You resumed {name}."))
    return context.done(Notice(f"You resumed {name}, but it was still {after.status}: {after.reason}", "warn"))
