"""Retrying jobs in bulk: a preview of what would be paid for, and then exactly those jobs."""

import asyncio
from collections import defaultdict

from msgspec import Struct
from msgspec.structs import asdict, replace
from starlette.responses import Response

from jobrelay.console.context import Context
from jobrelay.console.filters import Filters, Pin, moment
from jobrelay.console.forms import invalid
from jobrelay.console.notices import with_refusals
from jobrelay.console.templating import counted
from jobrelay.ledger.browsing import Selection
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.records import JobRow
from jobrelay.service.access import require_writer
from jobrelay.service.browsing import RETRIES_MAX

# A retry first reads its job's input, which may be large.
RETRIES_AT_ONCE = 8


class Reach(Struct, frozen=True):
    retries: bool = False  # Whether it also takes jobs that are retries themselves.


async def preview(context: Context) -> Response:
    """Show what a bulk retry would do. The form lists each job, so jobs that fail later are not retried with them."""
    require_writer(context.caller)
    filters, chosen = context.query(Filters), context.request.query_params.getlist("job")
    as_of, takes_retries = moment(context.query(Pin).as_of), bool(chosen) or context.query(Reach).retries
    if chosen:
        selection = Selection()
    elif as_of:
        selection = filters.selection()
        selection = replace(selection, until=min(selection.until or as_of, as_of))
    else:
        return context.pinned("retry")
    selection = replace(selection, states=[it for it in selection.states if it in ("failed", "canceled")])
    find = context.browsing.retryable
    jobs = await find(context.caller, selection, chosen or None, are_retries=None if takes_retries else False)
    rows = [job.row for job in jobs[:RETRIES_MAX]]
    causes = defaultdict[tuple[str, str, str], list[JobRow]](list)
    for row in rows:
        causes[row.provider, row.model, row.error.code if row.error else row.state].append(row)
    return await context.page(
        "retry",
        rows=rows,
        causes=sorted(causes.items(), key=lambda it: -len(it[1])),
        has_more=len(jobs) > RETRIES_MAX,
        left_out=len(set(chosen) - {row.job_id for row in rows}),
        retries_left_out=0 if takes_retries else len(await find(context.caller, selection, None, are_retries=True)),
        retries_max=RETRIES_MAX,
        filters=asdict(filters),
        as_of=as_of,
    )


async def retry(context: Context) -> Response:
    job_ids, filters = list(dict.fromkeys(context.form.getlist("job"))), context.query(Filters)
    if len(job_ids) > RETRIES_MAX:
        raise invalid(f"At most {RETRIES_MAX} jobs are retried at once.")
    refused: dict[str, str] = {}
    turns = asyncio.Semaphore(RETRIES_AT_ONCE)

    async def retry_one(job_id: str) -> bool:
        try:
            async with turns:
                job = await context.services.jobs.get(context.caller, job_id)
                return (await context.services.submission.retry(job, context.caller)).is_new
        except Refusal as refusal:
            refused[job_id] = str(refusal)
            return False

    made = sum(await asyncio.gather(*map(retry_one, job_ids)))
    text = f"Retried {counted(len(job_ids) - len(refused), 'job')}, each once."
    if earlier := len(job_ids) - len(refused) - made:
        text += f" {earlier:,} of those retries came from an earlier request, and were not paid for again."
    notice = with_refusals(text, refused)
    return context.done(notice) if context.form.get("has_more") else context.done(notice, "jobs", **asdict(filters))
