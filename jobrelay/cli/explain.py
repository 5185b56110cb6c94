"""Prints a job and its timeline for a person to read."""

import msgspec

from jobrelay.cli.output import plain, print_fields, print_table
from jobrelay.schemas.views import Job, Timeline, WaitingOn

OUTPUT_CHARS_MAX = 400

_WAITS: dict[WaitingOn, str] = {
    "earlier_job": "the job that it comes after",
    "submit": "its turn to be sent",
    "provider_account": "the provider account",
    "create_reply": "the provider's reply to its create",
    "lookup": "proof of whether its create arrived",
    "review": "a review",
    "provider": "the provider",
    "cancel": "the provider to take its cancel",
    "files": "its files to be copied",
}


def print_job(job: Job, timeline: Timeline | None = None) -> None:
    waiting = job.waiting
    flags = [
        job.state,
        "superseded" if job.superseded else "",
        "cancel requested" if job.cancel_requested else "",
    ]
    print_fields(
        {
            "job": job.job_id,
            "state": ", ".join(filter(None, flags)),
            "tenant": job.tenant,
            "key": job.request_key,
            "model": f"{job.model} at {job.provider}",
            "provider job": job.provider_job_id and f"{job.provider_job_id} ({job.provider_status})",
            "attempt": job.attempt if job.attempt > 1 else None,
            "corrects" if job.corrects else "retry of": job.retry_of,
            "corrected by": job.corrected_by,
            "route": job.route,
            "user": job.user,
            "group": job.group,
            "priority": job.priority or None,
            "after": job.after or job.after_group or ", ".join(job.after_jobs) or None,
            "cost": job.cost and f"{job.cost.amount} {job.cost.currency}",
            "shadow of": job.shadow_of,
            "erased": job.erased_at,
            "waits on": waiting and _WAITS[waiting.on],
            "next try": waiting and waiting.next_try_at,
            "last error": waiting and waiting.last_error,
            "deadline": job.deadline_at if waiting else None,
            "error": job.error and f"{job.error.code}: {job.error.message}",
            "output": job.output_url or _short(job.output),
            "duplicates": timeline and f"{timeline.duplicates_dropped} dropped",
        }
    )
    if job.output_assets:
        print("\nFiles")
        rows = [
            (asset.url, asset.name, asset.content_type, f"{asset.size} bytes", asset.sha256)
            for asset in job.output_assets
        ]
        print_table((), rows, indent="  ")
    if job.logs:
        print("\nLast logs")
        print_table((), [(line,) for line in job.logs.splitlines()], indent="  ")
    if job.files_lost:
        print("\nFiles lost")
        print_table((), [(file.path, file.code, file.message) for file in job.files_lost], indent="  ")
    if job.links_left:
        print("\nLinks left uncopied")
        print_table((), [(link,) for link in job.links_left], indent="  ")
    if timeline:
        print(f"\nTimeline, from {plain(job.created_at)}")
        events = [
            (
                f"{(event.at - job.created_at).total_seconds():+.3f}s",
                event.state or "",
                event.source,
                event.detail,
            )
            for event in timeline.events
        ]
        print_table(("time", "state", "source", "detail"), events, indent="  ")


def _short(output: object) -> str | None:
    text = None if output is None else msgspec.json.encode(output).decode()
    return f"{text[:OUTPUT_CHARS_MAX]}… (--json has it all)" if text and len(text) > OUTPUT_CHARS_MAX else text
