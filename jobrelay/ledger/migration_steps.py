"""Splits a migration into steps, and applies one without making the running processes wait."""

import asyncio
import itertools
import logging
import re
from dataclasses import dataclass

from psycopg import AsyncConnection, errors

from jobrelay.ledger.statements import SQL
from jobrelay.schemas.backoff import backoff_seconds

log = logging.getLogger(__name__)

# A comment, a quoted text, a function's body, or any one character.
_TOKEN = re.compile(r"""--[^\n]*|'[^']*'|"[^"]*"|(\$\w*\$).*?\1|.""", re.DOTALL)
_INDEX = re.compile(r"(CREATE(?: UNIQUE)?|DROP) INDEX (?:CONCURRENTLY )?(?:IF (?:NOT )?EXISTS )?(\w+)")
_LOCKED_TABLE = re.compile(r"(?:^ALTER TABLE|REFERENCES|^CREATE TRIGGER .*? ON)\s+(\w+)", re.DOTALL)
_TRIES_BEFORE_WARNING = 5


@dataclass(frozen=True)
class Step:
    migration: int
    position: int
    sql: str

    @property
    def index(self) -> str | None:
        """The index that it builds or drops."""
        return found[2] if (found := _INDEX.match(self.sql)) else None

    @property
    def is_backfill(self) -> bool:
        return self.sql.startswith(("UPDATE", "DELETE"))


def steps_of(migration: int, text: str) -> list[Step]:
    """Return one step for each statement."""
    tokens = (it[0] for it in _TOKEN.finditer(text) if not it[0].startswith("--"))
    statements = ("".join(part).strip() for is_end, part in itertools.groupby(tokens, ";".__eq__) if not is_end)
    return [Step(migration, position, sql) for position, sql in enumerate(filter(None, statements))]


async def apply_step(connection: AsyncConnection, step: Step) -> None:
    """Apply and record it. Where it would keep a writer waiting, it gives way and tries again."""
    tries = 0
    while True:
        try:
            if await _advance(connection, step):
                return
            tries = 0
        except (errors.LockNotAvailable, errors.DeadlockDetected):
            tries += 1
            if tries == _TRIES_BEFORE_WARNING:
                log.warning("A long transaction, such as a backup, holds up `%s`. Still trying.", _opening(step))
            await asyncio.sleep(backoff_seconds(tries, 0.2, 3))


def _opening(step: Step) -> str:
    return " ".join(step.sql.split()[:3])


async def _advance(connection: AsyncConnection, step: Step) -> bool:
    """Return whether the step is done. A backfill takes a transaction for each batch."""
    if step.index:
        await _change_index(connection, step, step.index)
    async with connection.transaction():
        await connection.execute(SQL["lift_timeouts"], {"is_local": True})
        # No writer waits for this lock. Waiting for it stops an autovacuum, which a short try would never outlast.
        for table in _LOCKED_TABLE.findall(step.sql):
            await connection.execute(f"LOCK TABLE {table} IN SHARE UPDATE EXCLUSIVE MODE")
        await connection.execute(SQL["limit_lock_wait"])
        if not step.index:
            cursor = await connection.execute(step.sql)
            if step.is_backfill and cursor.rowcount:
                return False
        await connection.execute(SQL["record_step"], {"migration": step.migration, "position": step.position})
    return True


async def _change_index(connection: AsyncConnection, step: Step, name: str) -> None:
    """This cannot run in a transaction, so an earlier try may have finished, or have left an invalid index."""
    is_wanted = step.sql.startswith("CREATE")
    if is_wanted and await (await connection.execute(SQL["valid_index"], {"name": name})).fetchone():
        return
    await connection.execute(f"DROP INDEX CONCURRENTLY IF EXISTS {name}")
    if is_wanted:
        await connection.execute(_INDEX.sub(r"\1 INDEX CONCURRENTLY \2", step.sql, count=1))
