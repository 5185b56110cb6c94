"""Sends many jobs' callbacks again, for a subscriber that has lost them, and rotates their secret."""

import re
from contextlib import suppress
from datetime import datetime

from msgspec.structs import replace

from jobrelay.ledger import callbacks, keys
from jobrelay.ledger.callbacks import EndFilter, Position
from jobrelay.ledger.ledger import Ledger
from jobrelay.schemas.errors import Refusal
from jobrelay.schemas.names import JOB_ID_PATTERN
from jobrelay.schemas.views import ApiKey, Page
from jobrelay.service.access import visible_tenant
from jobrelay.service.actions import by_caller
from jobrelay.service.paging import page_of
from jobrelay.streams.revocations import send_revocations


async def resend_callbacks(
    ledger: Ledger, caller: ApiKey, wanted: EndFilter, cursor: str | None, limit: int, *, dry_run: bool
) -> Page[str]:
    """One page of jobs, the latest end first, so that jobs which end meanwhile never prolong the work."""
    if wanted.until and wanted.until <= wanted.since:
        raise Refusal(400, "invalid_request", "`until` must be later than `since`.")
    wanted = replace(wanted, tenant=visible_tenant(caller, wanted.tenant))
    found = await callbacks.ends(ledger, wanted, _position(cursor) if cursor else None, limit + 1)
    ends = page_of(found, limit, _cursor)
    action = by_caller(caller, "callback.resend", wanted.tenant, since=wanted.since, until=wanted.until)
    job_ids = await callbacks.resend(ledger, [job_id for _, job_id in ends.items], action, dry_run=dry_run)
    return Page(job_ids, ends.next_cursor)


async def rotate_secret(ledger: Ledger, caller: ApiKey, tenant: str, from_generation: int) -> None:
    action = by_caller(caller, "callback_secret.rotate", tenant, generation=from_generation + 1)
    await keys.rotate_callback_secret(ledger.database, tenant, from_generation, action)
    await send_revocations(ledger.database, ledger.settings.kafka)


def _cursor(position: Position) -> str:
    ended_at, job_id = position
    return f"{ended_at:%Y%m%dT%H%M%S.%f}Z-{job_id}"


def _position(cursor: str) -> Position:
    if parts := re.fullmatch(f"([0-9T.]+Z)-({JOB_ID_PATTERN})", cursor):
        with suppress(ValueError):
            return datetime.fromisoformat(parts[1]), parts[2]
    raise Refusal(400, "invalid_request", "`cursor` must be the `next_cursor` of an earlier answer.")
