"""`jobrelay erase`."""

from typing import Annotated

import typer

from jobrelay.cli.options import Json


def erase(
    tenant: Annotated[str | None, typer.Option(help="Erase this tenant's jobs and uploads.")] = None,
    source_id: Annotated[str | None, typer.Option(help="Only the jobs of this source of the tenant.")] = None,
    user: Annotated[str | None, typer.Option(help="Only the jobs and uploads of this user of the tenant.")] = None,
    job: Annotated[str | None, typer.Option(metavar="JOB_ID", help="Erase one job instead.")] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
    as_json: Json = False,
) -> None:
    """Erase inputs, outputs and files for good. Open jobs are canceled. Safe to interrupt and rerun."""
    from jobrelay.cli.output import print_fields, print_json, progress_bar
    from jobrelay.cli.remote import connect, given
    from jobrelay.client import calls

    scope = given(source_id=source_id, user=user)
    if bool(job) == bool(tenant) or (job and scope) or "" in scope.values():
        raise typer.BadParameter("Give --job, or --tenant with or without a --source-id or a --user.")
    owner = f"the user {user!r}" if user else tenant
    what = f"every job that {owner} has of the source {source_id!r}" if source_id else f"all that {owner} has"
    what = f"{job}, with every other try of its request" if job else what
    if not yes:
        typer.confirm(f"Erase {what}? This cannot be undone.", abort=True, err=True)
    client, call = connect(), calls.erase_job(job) if job else calls.erase(tenant or "", **scope)
    jobs = files = 0
    with progress_bar() as progress:
        bar = progress.add_task("Jobs erased", total=None)
        while True:
            receipt = client.send(call)
            jobs, files = jobs + receipt.jobs_erased, files + receipt.files_erased
            progress.update(bar, completed=jobs, total=None if receipt.has_more else jobs)
            if not receipt.has_more:
                break
    receipt.jobs_erased, receipt.files_erased = jobs, files
    if as_json:
        return print_json([receipt])
    return print_fields(
        {"jobs erased": jobs, "files erased": files, "Kafka's copies expire by": receipt.kafka_copies_expire_at}
    )
