"""Brings the ledger's tables up to this release."""

from importlib.resources import files

from psycopg import AsyncConnection

from jobrelay.ledger.database import Database, translated_errors
from jobrelay.ledger.statements import SQL
from jobrelay.schemas.errors import JobrelayError

_FILES = list(files(__package__).joinpath("migrations").iterdir())
MIGRATIONS = {int(path.name[:4]): path for path in _FILES}
assert len(MIGRATIONS) == len(_FILES), "Two files in ledger/migrations have the same number."


async def _last_applied(connection: AsyncConnection) -> int:
    if await (await connection.execute(SQL["has_migrations"])).fetchall() != [(True,)]:
        return 0
    ((last,),) = await (await connection.execute(SQL["last_migration"])).fetchall()
    if last > max(MIGRATIONS):
        raise JobrelayError(f"The ledger is at migration {last}, newer than this release knows. Upgrade jobrelay.")
    return int(last)


async def migrate(database: Database) -> list[str]:
    """Apply what is missing, all or nothing, and return its names. Safe to run from several places at once."""
    with translated_errors():
        async with await database.connect() as connection, connection.transaction():
            # At a stricter default level, whoever waited for the lock would not see what its holder applied.
            await connection.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
            await connection.execute(SQL["lock_migrations"])
            last = await _last_applied(connection)
            missing = sorted(number for number in MIGRATIONS if number > last)
            for number in missing:
                await connection.execute(MIGRATIONS[number].read_bytes())
                await connection.execute(SQL["record_migration"], {"number": number, "name": MIGRATIONS[number].name})
    return [MIGRATIONS[number].name for number in missing]


async def check_migrated(database: Database) -> None:
    with translated_errors():
        async with await database.connect() as connection:
            if await _last_applied(connection) < max(MIGRATIONS):
                raise JobrelayError("The ledger's tables are missing or out of date. Run `jobrelay migrate`.")
