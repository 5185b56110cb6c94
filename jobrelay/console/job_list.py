"""Lists of jobs: filtered, searched, and retried in bulk."""

import asyncio
from collections import Counter
from datetime import UTC, datetime, timedelta
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import asdict
from starlette.responses import Response

from jobrelay.console.context import Context, go_to
from jobrelay.console.templating import SPANS
from jobrelay.ledger import reads
from jobrelay.ledger.browsing import Selection
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.names import first_id_at
from jobrelay.schemas.records import AssetRow
from jobrelay.schemas.requests import Label
from jobrelay.schemas.states import State
from jobrelay.service.access import require_writer
from jobrelay.service.browsing import RETRIES_MAX

Span = Literal["5m", "1h", "24h", "7d"]


class Filters(Struct, frozen=True):
    state: State | None = None
    provider: Label | None = None
    route: Label | None = None
    tenant: Label | None = None
    last: Span | None = None
    since: str | None = None
    until: str | None = None

    def selection(self) -> Selection:
        starts = [_moment(self.since)] if self.since else []
        if self.last:
            starts.append(datetime.now(UTC) - timedelta(seconds=SPANS[self.last]))
        return Selection(
            tenant=self.tenant,
            provider=self.provider,
            route=self.route,
            state=self.state,
            first_id=first_id_at("job", max(starts)) if starts else None,
            end_id=first_id_at("job", _moment(self.until)) if self.until else None,
        )


class Paging(Struct, frozen=True):
    cursor: Label | None = None


class Search(Struct, frozen=True):
    q: Annotated[str, Meta(max_length=1024)] = ""


def _moment(text: str) -> datetime:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise Refusal(400, "invalid_request", f"{text[:80]!r} is not a time such as 2026-03-01T14:30.") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


async def show(context: Context) -> Response:
    filters, cursor = context.query(Filters), context.query(Paging).cursor
    selection, settings, caller = filters.selection(), context.services.settings, context.caller
    return await context.page(
        "jobs",
        jobs=await context.browsing.page(caller, selection, cursor),
        counts=await context.browsing.counts(caller, selection),
        filters=asdict(filters),
        cursor=cursor,
        providers=[name for name, it in settings.providers.items() if caller.operator or it.serves(caller.tenant)],
    )


async def search(context: Context) -> Response:
    text = context.query(Search).q.strip()
    if not text:
        return go_to("jobs")
    found = await context.browsing.search(context.caller, text)
    if isinstance(found, AssetRow):
        return await context.page("search", text=text, jobs=[], upload=found)
    if len(found) == 1:
        return (
            go_to("reviews", text) if text.startswith(f"rev_{found[0].job_id[4:]}") else go_to("jobs", found[0].job_id)
        )
    return await context.page("search", text=text, jobs=found, upload=None)


async def preview_retry(context: Context) -> Response:
    """Show what a bulk retry would do. The form lists each job, so jobs that fail later are not retried with them."""
    require_writer(context.caller)
    filters, chosen = context.query(Filters), context.request.query_params.getlist("job")
    job_ids = await context.browsing.retryable(context.caller, filters.selection(), chosen or None)
    jobs = await reads.load_jobs(context.services.ledger.database, job_ids[:RETRIES_MAX])
    rows = [job.row for job in jobs.values()]
    groups = Counter((row.provider, row.model, row.error.code if row.error else row.state) for row in rows)
    return await context.page(
        "retry",
        job_ids=list(jobs),
        groups=groups.most_common(),
        has_more=len(job_ids) > RETRIES_MAX,
        left_out=len(set(chosen) - set(job_ids)),
        filters=asdict(filters),
    )


async def retry(context: Context) -> Response:
    job_ids = list(dict.fromkeys(context.form.getlist("job")))
    if len(job_ids) > RETRIES_MAX:
        raise Refusal(400, "invalid_request", f"At most {RETRIES_MAX} jobs are retried at once.")
    refused: dict[str, str] = {}
    # A retry first reads its job's input, which may be large.
    turns = asyncio.Semaphore(8)

    async def retry_one(job_id: str) -> bool:
        try:
            async with turns:
                job = await context.services.jobs.get(context.caller, job_id)
                return (await context.services.submission.retry(job)).is_new
        except Refusal as refusal:
            refused[job_id] = str(refusal)
            return False

    made = sum(await asyncio.gather(*map(retry_one, job_ids)))
    return await context.page("retried", made=made, repeats=len(job_ids) - made - len(refused), refused=refused)
