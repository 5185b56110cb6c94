"""Brings the ledger's tables up to this release.

Every migration after the first only adds, and is recorded in `additions`. A release refuses a ledger whose
`migrations` it does not know, so keeping them out of that table lets earlier releases go on running.
"""

from contextlib import suppress
from importlib.resources import files

from psycopg import AsyncConnection

from jobrelay.ledger.database import Database, Deadlock, translated_errors
from jobrelay.ledger.statements import SQL
from jobrelay.schemas.errors import JobrelayError

_FILES = list(files(__package__).joinpath("migrations").iterdir())
MIGRATIONS = {int(path.name[:4]): path for path in _FILES}
assert len(MIGRATIONS) == len(_FILES), "Two files in ledger/migrations have the same number."


async def _missing(connection: AsyncConnection) -> list[int]:
    async def numbers(statement: str) -> set[int]:
        return {number for (number,) in await (await connection.execute(SQL[statement])).fetchall()}

    ((has_migrations, has_additions),) = await (await connection.execute(SQL["has_migrations"])).fetchall()
    required = await numbers("applied_migrations") if has_migrations else set()
    if (last := max(required, default=0)) > max(MIGRATIONS):
        raise JobrelayError(f"The ledger is at migration {last}, newer than this release knows. Upgrade jobrelay.")
    return sorted(MIGRATIONS.keys() - required - (await numbers("applied_additions") if has_additions else set()))


async def migrate(database: Database) -> list[str]:
    """Apply what is missing, all or nothing, and return its names. Safe to run from several places at once."""
    while True:
        # Running processes take the same tables in other orders.
        with suppress(Deadlock), translated_errors():
            async with await database.connect() as connection, connection.transaction():
                # At a stricter default level, whoever waited for the lock would not see what its holder applied.
                await connection.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
                await connection.execute(SQL["lock_migrations"])
                missing = await _missing(connection)
                for number in missing:
                    await connection.execute(MIGRATIONS[number].read_bytes())
                    record = SQL["record_migration" if number == 1 else "record_addition"]
                    await connection.execute(record, {"number": number, "name": MIGRATIONS[number].name})
            return [MIGRATIONS[number].name for number in missing]


async def check_migrated(database: Database) -> None:
    with translated_errors():
        async with await database.connect() as connection:
            if await _missing(connection):
                raise JobrelayError("The ledger's tables are missing or out of date. Run `jobrelay migrate`.")
