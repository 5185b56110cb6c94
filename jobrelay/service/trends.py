"""Throughput, latency and each model's health over time, counted exactly from the ledger."""

from datetime import UTC, datetime, timedelta

from msgspec import Struct

from jobrelay.ledger import browsing
from jobrelay.ledger.browsing import Ends, Span
from jobrelay.ledger.database import Database
from jobrelay.schemas.health import ModelHealth
from jobrelay.schemas.views import ApiKey
from jobrelay.service.access import visible_tenant

STEPS = 60
JOBS_READ_MAX = 50_000


class Trend(Struct, frozen=True):
    since: datetime
    until: datetime
    step_seconds: int
    steps: list[Ends]
    whole: Ends
    models: list[ModelHealth]
    shortened: bool  # The span that was asked for holds more than `JOBS_READ_MAX` ends.

    def start_of(self, step: int) -> datetime:
        return min(self.since + timedelta(seconds=step * self.step_seconds), self.until)


async def trend(database: Database, caller: ApiKey, span_seconds: int) -> Trend:
    tenant, now = visible_tenant(caller, None), datetime.now(UTC)
    asked = Span(tenant, now - timedelta(seconds=span_seconds), now)
    edge = await browsing.nth_newest_end(database, asked, JOBS_READ_MAX)
    step_seconds = max(1, int((now - edge).total_seconds() if edge else span_seconds) // STEPS)
    # Steps start at fixed times, so a bar keeps its height from one refresh to the next.
    since = datetime.fromtimestamp((now.timestamp() // step_seconds + 1 - STEPS) * step_seconds, UTC)
    shown = asked._replace(since=since)
    ends = await browsing.ends_by_step(database, shown, step_seconds)
    models = await browsing.model_health(database, shown)
    steps = [ends.get(step, Ends()) for step in range(STEPS)]
    return Trend(since, now, step_seconds, steps, ends[None], models, shortened=edge is not None)
