"""Brings the ledger's tables up to this release, beside running processes.

A release refuses a ledger whose `migrations` holds a number that it does not know. A migration that only adds is
recorded in `additions` instead, which says that earlier releases may go on running, and may start again.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.resources import files

from psycopg import AsyncConnection, IsolationLevel

from jobrelay.ledger.database import Database, translated_errors
from jobrelay.ledger.migration_steps import Step, apply_step, steps_of
from jobrelay.ledger.statements import SQL
from jobrelay.schemas.errors import JobrelayError

_FILES = list(files(__package__).joinpath("migrations").iterdir())
MIGRATIONS = {int(path.name[:4]): path for path in _FILES}
assert len(MIGRATIONS) == len(_FILES), "Two files in ledger/migrations have the same number."

_TURN_POLL_SECONDS = 0.1


def steps(number: int) -> list[Step]:
    return steps_of(number, MIGRATIONS[number].read_text(encoding="utf-8"))


async def _missing(connection: AsyncConnection) -> list[int]:
    ((has_migrations, has_additions),) = await (await connection.execute(SQL["has_migrations"])).fetchall()
    required = await _numbers(connection, "applied_migrations") if has_migrations else set()
    if (last := max(required, default=0)) > max(MIGRATIONS):
        raise JobrelayError(f"The ledger is at migration {last}, newer than this release knows. Upgrade jobrelay.")
    added = await _numbers(connection, "applied_additions") if has_additions else set()
    return sorted(MIGRATIONS.keys() - required - added)


async def _numbers(connection: AsyncConnection, statement: str, **values: int) -> set[int]:
    return {number for (number,) in await (await connection.execute(SQL[statement], values)).fetchall()}


async def migrate(database: Database) -> list[str]:
    """Apply what is missing, and return its names. Safe to interrupt, and to run from several places at once."""
    with translated_errors():
        async with _alone(database), await database.connect() as connection:
            await connection.set_isolation_level(IsolationLevel.READ_COMMITTED)
            await connection.set_up()
            if not connection.behind_pooler:  # A pooler would hand these settings on to its other clients.
                await connection.execute(SQL["lift_timeouts"], {"is_local": False})
            await connection.execute(SQL["create_migration_tables"])
            missing = await _missing(connection)
            for number in missing:
                await _apply(connection, number)
    return [MIGRATIONS[number].name for number in missing]


@asynccontextmanager
async def _alone(database: Database) -> AsyncIterator[None]:
    """Hold the lock on migrations in an idle transaction, since a pooler keeps no session's lock.

    An index build waits for every older snapshot. So this transaction keeps none: it reads committed rows, polls
    rather than blocks, and ends on a statement without parameters, which leaves no portal open.
    """
    async with await database.connect() as connection:
        await connection.set_isolation_level(IsolationLevel.READ_COMMITTED)
        async with connection.transaction():
            await connection.execute(SQL["lift_timeouts"], {"is_local": True})
            while True:
                if await (await connection.execute(SQL["try_lock_migrations"])).fetchall() == [(True,)]:
                    break
                await asyncio.sleep(_TURN_POLL_SECONDS)
            yield


async def _apply(connection: AsyncConnection, number: int) -> None:
    record = {"number": number, "name": MIGRATIONS[number].name}
    if number == 1:  # No process can be running yet.
        async with connection.transaction():
            await connection.execute(MIGRATIONS[number].read_bytes())
            await connection.execute(SQL["record_migration"], record)
        return
    done = await _numbers(connection, "applied_steps", migration=number)
    for step in steps(number):
        if step.position not in done:
            await apply_step(connection, step)
    await connection.execute(SQL["record_addition"], record)


async def check_migrated(database: Database) -> None:
    with translated_errors():
        async with await database.connect() as connection:
            if await _missing(connection):
                raise JobrelayError("The ledger's tables are missing or out of date. Run `jobrelay migrate`.")
