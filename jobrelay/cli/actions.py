"""`jobrelay actions`."""

from typing import Annotated

import typer

from jobrelay.cli.options import Json, Limit, Tenant, time_span
from jobrelay.schemas.actions import ActionName


def actions(
    action: Annotated[
        ActionName | None, typer.Option(metavar="NAME", help="Only this action, such as provider.pause.")
    ] = None,
    subject: Annotated[
        str | None, typer.Option(help="Only those on this id, or on the account, user, group or source of this name.")
    ] = None,
    key_id: Annotated[str | None, typer.Option("--key", metavar="KEY_ID", help="Only those of this key.")] = None,
    tenant: Tenant = None,
    since: Annotated[str | None, typer.Option(metavar="TIME", help="Only since a time, or an age: 12h.")] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="Only before a time, or an age.")] = None,
    limit: Limit = 50,
    as_json: Json = False,
) -> None:
    """List who paused, resolved, erased or replayed what, newest first. For operators."""
    from jobrelay.cli.output import print_json, print_table
    from jobrelay.cli.remote import listed
    from jobrelay.client import calls

    call = calls.actions(action=action, subject=subject, key_id=key_id, tenant=tenant, **time_span(since, until))
    found = listed(call, limit)
    if as_json:
        return print_json(found)
    rows = (
        (it.at, it.actor or it.key_id, it.via, it.action, it.tenant, it.subject, it.count, _pairs(it.details))
        for it in found
    )
    columns = ("at", "by", "via", "action", "tenant", "subject", "count", "details")
    return print_table(columns, rows, empty="No actions.")


def _pairs(details: dict[str, str]) -> str:
    return ", ".join(f"{name} {value}" for name, value in details.items())
