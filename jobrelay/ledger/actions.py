"""Writes and reads the action log. An action commits with its change, and one that changed nothing is left out."""

from typing import Any

import msgspec
from msgspec.structs import asdict

from jobrelay.ledger.batch import as_json
from jobrelay.ledger.database import Database, Row, Transaction
from jobrelay.schemas.actions import Action, ActionFilter, LoggedAction, digest

_decode = msgspec.json.Decoder(LoggedAction).decode


def record(transaction: Transaction, action: Action | None, count: int | None = 1) -> None:
    if action and count != 0:
        transaction.run("log_action", action=as_json([action]), count=count)


async def record_start(database: Database, action: Action | None) -> None:
    """Work that takes many transactions is logged first, so that an interrupted run leaves a trace too."""
    if action:
        async with database.transaction() as transaction:
            record(transaction, action, None)


async def change(database: Database, action: Action | None, statement: str, /, **values: Any) -> list[Row]:
    """Run a statement that returns a row for each thing that it changed, and log the action with it."""
    if action is None:
        return await database.rows(statement, **values)
    async with database.transaction() as transaction:
        transaction.run("plan_for_values")
        rows = await transaction.rows(statement, **values)
        record(transaction, action, len(rows))
    return rows


async def newest(database: Database, wanted: ActionFilter, before: int | None, limit: int) -> list[LoggedAction]:
    """A subject also finds the name that its digest stands for, and a job's id finds that job's reviews."""
    subject = wanted.subject or ""
    reviews = f"rev_{subject.removeprefix('job_')}_" if subject.startswith("job_") else None
    rows = await database.rows(
        "newest_actions", digest=digest(subject), reviews=reviews, before=before, limit=limit, **asdict(wanted)
    )
    return [_decode(text) for (text,) in rows]
