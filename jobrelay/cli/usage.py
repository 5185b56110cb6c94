"""`jobrelay usage` and `jobrelay export`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from jobrelay.cli.options import Json, Tenant
from jobrelay.schemas.errors import JobrelayError


def usage(
    by: Annotated[str, typer.Option(help="Any of tenant, user, account, model, route and day, with commas.")] = "model",
    since: Annotated[str | None, typer.Option(metavar="DAY", help="In UTC. Default: the month's first day.")] = None,
    until: Annotated[str | None, typer.Option(metavar="DAY", help="The first day that is left out.")] = None,
    user: Annotated[str | None, typer.Option(help="Only this user's.")] = None,
    tenant: Tenant = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, for a spreadsheet.")] = False,
    as_json: Json = False,
) -> None:
    """Report the jobs that ended, their failures, cost and time."""
    from jobrelay.cli.output import print_json, print_table
    from jobrelay.cli.remote import connect, given
    from jobrelay.client import calls

    if as_csv and as_json:
        raise typer.BadParameter("Give --csv or --json, not both.")
    dimensions: list[Any] = list(dict.fromkeys(by.replace(",", " ").split()))
    report = connect().send(calls.usage(dimensions, since, until, **given(user=user, tenant=tenant)))
    if as_json:
        print_json(report.items)
    elif as_csv:
        sys.stdout.buffer.write(report.as_csv(dimensions))
    else:
        names, *rows = report.table(dimensions)
        print_table([str(it).replace("_", " ") for it in names], rows, empty=f"No job has ended since {report.since}.")


def export(
    cursor_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Keeps the position, so that the next run goes on from it.")
    ] = None,
    tenant: Tenant = None,
) -> None:
    """Print ended jobs as JSON Lines, for a warehouse. A job may come again, so load them by job_id."""
    from jobrelay.cli.output import print_json
    from jobrelay.cli.remote import connect
    from jobrelay.client import calls
    from jobrelay.local.files import write_private

    client, has_more = connect(), True
    try:
        cursor = cursor_file.read_text("utf-8-sig").strip() if cursor_file and cursor_file.exists() else None
        while has_more:
            page = client.send(calls.export(cursor or None, tenant=tenant))
            print_json(page.items)
            cursor, has_more = page.cursor, page.has_more
        if cursor_file:
            write_private(cursor_file, f"{cursor}\n")
    except (OSError, UnicodeDecodeError) as error:
        raise JobrelayError(f"The export stopped, and the next run repeats it: {error}.") from None
