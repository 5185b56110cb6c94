"""`jobrelay jobs`. These commands call the API at JOBRELAY_URL with JOBRELAY_API_KEY."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from jobrelay.cli.options import Json, Limit, Provider, Tenant, parse_time, time_span
from jobrelay.cli.unmatched import list_events
from jobrelay.schemas.states import EndState, IfUncertain, State

if TYPE_CHECKING:
    from jobrelay.schemas.views import Job

app = typer.Typer(help="Submit, find and steer jobs.", no_args_is_help=True)

JobId = Annotated[str, typer.Argument(metavar="JOB", help="Our id, or the provider's.")]
Wait = Annotated[bool, typer.Option("--wait", help="Wait for the end. Exits with 1 unless it is `completed`.")]


@app.command()
def submit(
    provider: Annotated[str | None, typer.Option(help="An account's name in the settings.")] = None,
    model: Annotated[str | None, typer.Option(help="Such as black-forest-labs/flux-schnell.")] = None,
    route: Annotated[str | None, typer.Option(help="In place of --provider and --model.")] = None,
    job_input: Annotated[str | None, typer.Option("--input", metavar="JSON", help="The model's input.")] = None,
    key: Annotated[str | None, typer.Option(help="The same key and request return the same job.")] = None,
    source: Annotated[str | None, typer.Option(metavar="ID@VERSION", help="In place of --key.")] = None,
    action: Annotated[str | None, typer.Option(help="What is made from the source.")] = None,
    metadata: Annotated[str | None, typer.Option(metavar="JSON", help="Comes back with the job.")] = None,
    deadline_seconds: Annotated[float | None, typer.Option(help="Counted from now.")] = None,
    callback_url: Annotated[str | None, typer.Option(help="Gets the completion event, signed.")] = None,
    after: Annotated[str | None, typer.Option(metavar="JOB_ID", help="Send it once this job has completed.")] = None,
    provider_job_id: Annotated[str | None, typer.Option(help="Adopt this provider job.")] = None,
    user: Annotated[str | None, typer.Option(help="Your own customer, whom the job is for.")] = None,
    group: Annotated[str | None, typer.Option(help="A name for a set of jobs.")] = None,
    priority: Annotated[int | None, typer.Option(help="Higher goes first. Default: 0.")] = None,
    if_uncertain: Annotated[
        IfUncertain | None,
        typer.Option(help="For a create that the provider's records cannot settle. `resend` may pay twice."),
    ] = None,
    file: Annotated[
        Path | None,
        typer.Option(help="CSV or JSON Lines of requests, each with a `key` or a `source`. Safe to rerun."),
    ] = None,
    wait: Wait = False,
    as_json: Json = False,
) -> None:
    """Submit a job, or a file of them. With --file, the other options fill in what a line leaves out."""
    from jobrelay.cli import submitting

    fields = submitting.request_fields(
        provider=provider,
        model=model,
        route=route,
        after=after,
        input=job_input,
        source=source,
        action=action,
        metadata=metadata,
        deadline_seconds=deadline_seconds,
        callback_url=callback_url,
        provider_job_id=provider_job_id,
        if_uncertain=if_uncertain,
        user=user,
        group=group,
        priority=priority,
    )
    if file and (key or source):
        raise typer.BadParameter("With --file, each line has its own `key` or `source`.")
    if file:
        succeeded = submitting.submit_file(file, fields, wait=wait, as_json=as_json)
    else:
        succeeded = submitting.submit_one(fields, key, wait=wait, as_json=as_json)
    if not succeeded:
        raise typer.Exit(1)


@app.command("list")
def list_jobs(
    state: Annotated[State | None, typer.Option(help="Only those in this state.")] = None,
    provider: Provider = None,
    source_id: Annotated[str | None, typer.Option(help="Only this source's.")] = None,
    route: Annotated[str | None, typer.Option(help="Only this route's.")] = None,
    user: Annotated[str | None, typer.Option(help="Only this user's.")] = None,
    group: Annotated[str | None, typer.Option(help="Only this group's.")] = None,
    model: Annotated[str | None, typer.Option(help="Only this model's.")] = None,
    since: Annotated[str | None, typer.Option(metavar="TIME", help="Created since a time, or an age: 12h.")] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="Created before a time, or an age.")] = None,
    tenant: Tenant = None,
    limit: Limit = 50,
    as_json: Json = False,
) -> None:
    """List jobs, newest first."""
    from jobrelay.cli.output import print_json, print_table
    from jobrelay.cli.remote import given, listed
    from jobrelay.client import calls

    scope = given(tenant=tenant, user=user, group=group, source_id=source_id) | time_span(since, until)
    jobs = listed(calls.jobs(state=state, provider=provider, route=route, model=model, **scope), limit)
    if as_json:
        return print_json(jobs)
    rows = ((job.job_id, job.tenant, job.state, job.model, job.created_at, _note(job)) for job in jobs)
    return print_table(("job", "tenant", "state", "model", "created", "note"), rows, empty="No jobs.")


def _note(job: "Job") -> str | None:
    if job.error:
        return job.error.code
    return f"waits on {job.waiting.on}" if job.waiting else None


@app.command()
def show(job_id: JobId, as_json: Json = False) -> None:
    """Explain a job: its timeline, who won each state, and what it waits on."""
    from msgspec.structs import asdict

    from jobrelay.cli.explain import print_job
    from jobrelay.cli.output import print_json
    from jobrelay.cli.remote import connect, find_job
    from jobrelay.client import calls

    client = connect()
    job = find_job(client, job_id)
    timeline = client.send(calls.timeline(job.job_id))
    if as_json:
        return print_json([asdict(job) | asdict(timeline)])
    return print_job(job, timeline)


def _steer(job_id: str, verb: str, wait: bool, as_json: bool, wanted: State) -> None:
    from jobrelay.cli.remote import connect, find_job
    from jobrelay.cli.submitting import report
    from jobrelay.client import calls

    client = connect()
    job = report(client, client.send(calls.steer(find_job(client, job_id).job_id, verb)), wait=wait, as_json=as_json)
    if wait and job.state != wanted:
        raise typer.Exit(1)


@app.command()
def cancel(
    job_id: JobId,
    wait: Annotated[
        bool, typer.Option("--wait", help="Wait for the end. Exits with 1 unless it is `canceled`.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Ask for a cancel. If the provider finished first, the job completes."""
    _steer(job_id, "cancel", wait, as_json, "canceled")


@app.command()
def retry(job_id: JobId, wait: Wait = False, as_json: Json = False) -> None:
    """Run a failed or canceled job again, as a new job. Asking twice pays once."""
    _steer(job_id, "retry", wait, as_json, "completed")


@app.command()
def poll(job_id: JobId, wait: Wait = False, as_json: Json = False) -> None:
    """Read the job's status from its provider now."""
    _steer(job_id, "poll", wait, as_json, "completed")


@app.command()
def resend_callback(job_id: JobId, as_json: Json = False) -> None:
    """Deliver an ended job's callback again. `show` lists each delivery."""
    _steer(job_id, "resend-callback", False, as_json, "completed")


@app.command()
def resend_callbacks(
    since: Annotated[str, typer.Option(metavar="TIME", help="Jobs that ended since this time, or an age such as 2d.")],
    until: Annotated[str | None, typer.Option(metavar="TIME", help="Jobs that ended before this.")] = None,
    state: Annotated[EndState | None, typer.Option(help="Only those that ended so.")] = None,
    tenant: Tenant = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count them, and send nothing.")] = False,
    as_json: Json = False,
) -> None:
    """Deliver many jobs' callbacks again, each with its old event id. Safe to interrupt and rerun."""
    from jobrelay.cli.output import print_json, progress_bar
    from jobrelay.cli.remote import connect
    from jobrelay.client import calls

    start, end = parse_time("--since", since), parse_time("--until", until)
    job_ids = connect().each(calls.resend_callbacks(start, end, state=state, tenant=tenant, dry_run=dry_run))
    with progress_bar() as progress:
        count = sum(1 for _ in progress.track(job_ids, description="Callbacks"))
    if as_json:
        return print_json([{"callbacks": count, "dry_run": dry_run}])
    return print(f"Callbacks that {'would be' if dry_run else 'are being'} sent again: {count}")


app.command("unmatched")(list_events)
