"""The page of one job: its timeline, its files, and the actions that it allows."""

import re
from contextlib import suppress
from itertools import pairwise
from typing import NamedTuple

from starlette.responses import Response

from jobrelay.console.context import Context
from jobrelay.console.notices import Notice, unchanged
from jobrelay.console.templating import command
from jobrelay.lifecycle.draft import callback_url_of
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.names import ASSET_ID_PATTERN
from jobrelay.schemas.records import AssetRow, JobRecord, JobRow
from jobrelay.schemas.views import JobEvent
from jobrelay.service.browsing import EXCERPT_CHARS

PREVIEWS_MAX = 24
_DECISION = re.compile(r"(\w+ \(attempt \d+\)) \w+: (.*)", re.DOTALL)
_INPUT_FILE = re.compile(rf'"\$asset":\s*"({ASSET_ID_PATTERN})"')


class Action(NamedTuple):
    verb: str
    label: str
    command: str
    warning: str | None = None


class Step(NamedTuple):
    """A timeline entry, with the wait that led up to it. `left` and `width` are percentages of the whole."""

    event: JobEvent
    after_seconds: float
    waited_seconds: float
    left: float
    width: float


def _actions(job: JobRecord, *, can_retry: bool, has_callback: bool) -> list[Action]:
    row = job.row
    is_open = row.finished_at is None
    offers = [
        ("poll", "Poll now", job.task("poll") is not None, None),
        ("cancel", "Cancel", is_open and not row.cancel_requested and not row.latch, "Cancel this job?"),
        (
            "retry",
            "Retry",
            can_retry and not row.shadow_of and row.is_retryable,
            "A retry is a new job. It is paid for, unless the provider still has this job's result.",
        ),
        ("resend-callback", "Resend callback", not is_open and has_callback, None),
    ]
    actions = [Action(verb, label, command("jobs", verb, row.job_id), ask) for verb, label, fits, ask in offers if fits]
    erase = Action("erase", "Erase", command("erase", "--job", row.job_id), "Erase every try of this job, for good?")
    return [] if row.erased_at else [*actions, erase]


def _steps(events: list[JobEvent]) -> list[Step]:
    if not events:
        return []
    times = [0, *((event.at - events[0].at).total_seconds() for event in events)]
    scale = 100 / (max(times) or 1)
    return [
        Step(event, end, end - start, start * scale, max(0, end - start) * scale)
        for event, (start, end) in zip(events, pairwise(times), strict=True)
    ]


def _last_reasons(events: list[JobEvent]) -> dict[str, str]:
    """Return the timeline's last reason for each operation, under a name such as `create (attempt 1)`."""
    decisions = (_DECISION.fullmatch(event.detail) for event in events if event.kind == "operation")
    return {decision[1]: decision[2] for decision in decisions if decision}


async def _input_files(context: Context, job_input: str) -> list[AssetRow]:
    found = []
    for asset_id in list(dict.fromkeys(_INPUT_FILE.findall(job_input)))[:PREVIEWS_MAX]:
        with suppress(Refusal):  # It has been erased since.
            found.append(await context.services.assets.get(context.caller, asset_id))
    return found


async def show(context: Context, job_id: str) -> Response:
    jobs = context.services.jobs
    record = await context.browsing.job(context.caller, job_id)
    timeline = await jobs.timeline(record)
    job_input, successors = await context.browsing.input_of(record), await context.browsing.successors(record)
    has_callback = callback_url_of(record.row, context.services.settings.tenants) is not None
    return await context.page(
        "job",
        has_callback=has_callback,
        job=(await jobs.explain([record]))[0],
        record=record,
        timeline=timeline,
        steps=_steps(timeline.events),
        reasons=_last_reasons(timeline.events),
        input=job_input,
        input_files=await _input_files(context, job_input or ""),
        successors=successors,
        actions=_actions(
            record, can_retry=job_input is not None and successors.keys() <= {"shadow"}, has_callback=has_callback
        ),
        previews_max=PREVIEWS_MAX,
    )


async def show_events(context: Context, job_id: str) -> Response:
    """Show the job's records in Kafka. They load separately, so the job's page is quick and works without Kafka."""
    jobs = context.services.jobs
    record = await jobs.get(context.caller, job_id)
    evidence = await context.console.event_reader.evidence(record, (await jobs.timeline(record)).events)
    return await context.page("job_events", row=record.row, evidence=evidence)


async def show_logs(context: Context, job_id: str) -> Response:
    """Show a running job's logs. They load separately, since they are read from the provider."""
    record = await context.services.jobs.get(context.caller, job_id)
    live = await context.services.live.now(record)
    return await context.page(
        "job_logs", row=record.row, logs=(live.logs or "")[-EXCERPT_CHARS:], progress=live.progress
    )


async def act(context: Context, job_id: str, verb: str) -> Response:
    """The page may be out of date, so each notice follows from the job as the action found and left it."""
    services, caller = context.services, context.caller
    job = await services.jobs.get(caller, job_id)
    match verb:
        case "poll":
            is_polled = (await services.jobs.poll(job, caller)).task("poll") is not None
            notice = Notice("You asked for a status read.") if is_polled else unchanged("it was no longer being polled")
        case "cancel":
            notice = _canceled(job.row, (await services.jobs.cancel(job, caller)).row)
        case "resend-callback":
            await services.jobs.resend_callback(job, caller)
            notice = Notice("You asked for the callback to be sent again.")
        case "retry":
            created = await services.submission.retry(job, caller)
            job_id, notice = created.job.row.job_id, Notice(f"You retried {job_id}. This is the new job.")
            notice = notice if created.is_new else unchanged("it already had this job as its retry or correction")
        case "erase":
            erased = (await services.erasure.erase_job(caller, job)).jobs_erased
            notice = Notice("You erased the job. Its key stays used.") if erased else unchanged("it was already erased")
        case _:
            raise Refusal(404, "not_found", "A job has no such action.")
    return context.done(notice, "jobs", job_id)


def _canceled(before: JobRow, after: JobRow) -> Notice:
    if after.state == "canceled" and after.cancel_requested and not before.finished_at:
        return Notice("You canceled the job.")
    if after.finished_at:
        return unchanged(f"the job had already ended as {after.state}")
    if before.cancel_requested:
        return unchanged("its cancel had already been requested")
    if after.latch:
        return Notice(f"The cancel came too late: the provider had already ended it as {after.latch.state}.", "warn")
    return Notice("You asked to cancel the job. A provider that finishes first still bills it, and the result is kept.")


async def send_file(context: Context, asset_id: str) -> Response:
    asset = await context.services.assets.get(context.caller, asset_id)
    return await context.console.send_asset(context.services, context.request, asset)
