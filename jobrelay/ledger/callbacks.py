"""Finds ended jobs that have a callback, and makes those callbacks due again."""

from contextlib import suppress
from datetime import datetime

from msgspec import Struct
from msgspec.structs import asdict

from jobrelay.ledger import actions
from jobrelay.ledger.ledger import Ledger
from jobrelay.lifecycle.facts import CallbackRequested
from jobrelay.schemas.actions import Action
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.states import EndState

Position = tuple[datetime, str]  # A job's end, and its id.


class EndFilter(Struct, frozen=True, kw_only=True):
    since: datetime  # Ended at this time or later.
    until: datetime | None
    tenant: str | None
    states: list[EndState] | None


async def ends(ledger: Ledger, wanted: EndFilter, before: Position | None, limit: int) -> list[Position]:
    ended_before, id_before = before or (None, None)
    return await ledger.database.rows(
        "ends_with_callback",
        with_endpoint=[name for name, tenant in ledger.settings.tenants.items() if tenant.callback_url],
        ended_before=ended_before,
        id_before=id_before,
        limit=limit,
        **asdict(wanted),
    )


async def resend(ledger: Ledger, job_ids: list[str], action: Action, *, dry_run: bool) -> list[str]:
    """The jobs whose callback is now due. Others have none, as when one was erased since it was found."""
    due = []
    async with ledger.batch(dry_run=dry_run) as batch:
        await (batch.load if dry_run else batch.lock)(job_ids)
        for job_id in filter(batch.jobs.__contains__, job_ids):
            with suppress(Refusal):
                due.append(batch.apply(CallbackRequested(job_id)).row.job_id)
        actions.record(batch.transaction, None if dry_run else action, len(due))
    return due
